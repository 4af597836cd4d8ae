"""Two runs' results, side by side."""

import os

from .analysis import compare as analysis
from .analysis.changes import add_changes
from .analysis.results import Analysis
from .summary import Summary, analyse
from .views.comparison import render_comparison
from .views.notebook import in_a_frame

Run = Summary | str | os.PathLike[str]


class Comparison:
    """What `compare` returns. `str()` gives it as text, and a notebook shows it as a page."""

    def __init__(self, comparison: analysis.Comparison, damage: list[str]) -> None:
        self._comparison, self._damage = comparison, damage

    def to_dict(self) -> analysis.Comparison:
        """Returns it as plain data, as `loopprof compare --format json` prints it."""
        return self._comparison

    def to_html(self) -> str:
        """Returns it as one page that needs no network."""
        from .views.comparison_page import render_page

        return render_page(self._comparison)

    def _repr_html_(self) -> str:
        return in_a_frame(self.to_html())

    def __str__(self) -> str:
        return render_comparison(self._comparison)

    __repr__ = __str__


def compare(a: Run, b: Run | None = None, *, fail_above: float | None = None) -> Comparison:
    """Shows how a run differs from an earlier one, and why.

    Args:
        a: The baseline: a `Summary`, or a run folder, which stands for its newest run.
        b: The run to judge. Without it, the two newest runs of the folder `a` are compared.
        fail_above: A percentage. The streams that are slower by more than this are listed under `"failed"`.

    Returns:
        The comparison, with `to_dict()` and `to_html()`.

    Raises:
        ValueError: If a run cannot be read, or the two share no stream.

    Example:
        >>> print(compare("runs/before", "runs/after"))
    """
    (name_a, before), (name_b, after) = _two_newest(a) if b is None else (_read(a), _read(b))
    result = {"a": name_a, "b": name_b, **analysis.compare(before.streams, after.streams, fail_above)}
    add_changes(result, before, after)
    return Comparison(result, [line for side in (before, after) for line in side.report.get("damage", [])])


def _read(run: Run) -> tuple[str, Analysis]:
    if not isinstance(run, Summary):
        return os.fspath(run), analyse(os.fspath(run), None, None)
    facts = run.to_dict()["run"]
    return f"{facts['folder']}, run {facts['number']}" if facts else "no run", run._analysis


def _two_newest(folder: Run) -> list[tuple[str, Analysis]]:
    if isinstance(folder, Summary):
        raise ValueError("a Summary is one run; give a second one to compare it with")
    location, newest = _read(folder)
    facts = newest.report["run"]
    if not facts or facts["number"] < 2:
        raise ValueError(f"{location} has only one run; run the job again, or name a second folder")
    earlier = analyse(location, facts["number"] - 1, None)
    return [_read(Summary(side)) for side in (earlier, newest)]
