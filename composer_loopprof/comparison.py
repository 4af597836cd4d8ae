"""Two runs' results, side by side."""

import os
from typing import NamedTuple

from .analysis import compare as analysis
from .analysis.compare.soundness import flaws_of
from .analysis.plain_traces import PlainTraces
from .analysis.results import Analysis, analyse_traces
from .imports import own_imports
from .store.folder import RunFolder
from .store.names import shown_location
from .store.runs import Run as StoredRun
from .store.runs import by_command
from .summary import Summary, analyse_in
from .traces.folder import traces_or_runs
from .views.comparison import render_comparison
from .views.notebook import in_a_frame

Run = Summary | str | os.PathLike[str]


class Comparison:
    """What `compare` returns. `str()` gives it as text, and a notebook shows it as a page."""

    def __init__(self, comparison: analysis.Comparison, damage: list[str], titles: dict[str, str]) -> None:
        self._comparison, self._damage, self._titles = comparison, damage, titles

    def to_dict(self) -> analysis.Comparison:
        """Returns it as plain data, as `loopprof compare --format json` prints it."""
        return self._comparison

    def to_html(self) -> str:
        """Returns it as one page that needs no network."""
        with own_imports():
            from .views.comparison_page import render_page

        return render_page(self._comparison, self._titles)

    def _repr_html_(self) -> str:
        return in_a_frame(self.to_html(), str(self))

    def __str__(self) -> str:
        return render_comparison(self._comparison)

    __repr__ = __str__


def compare(a: Run, b: Run | None = None, *, fail_above: float | None = None) -> Comparison:
    """Shows how a run differs from an earlier one, and why. See docs/compare.md.

    Args:
        a: The baseline: a `Summary`, a run folder, which stands for its newest run, or plain traces.
        b: The run to judge. Without it, the runs of the two newest commands in the folder `a` are compared.
        fail_above: A percentage. The streams that are slower by more than this, or whose new stalls cost
            more, are listed under `"failed"`. So are all streams if `b` crashed, was killed or is damaged.

    Returns:
        The comparison. Like a `Summary`, it has `str()`, `to_dict()` and `to_html()`.

    Raises:
        ValueError: If a run cannot be read, or the two share no stream.

    Example:
        >>> print(compare("runs/before", "runs/after"))
    """
    return compare_runs(a, b, fail_above)


def compare_runs(
    a: Run, b: Run | None, fail_above: float | None, run_a: int | None = None, run_b: int | None = None
) -> Comparison:
    """Does the work of `compare`, for the command too. That can choose runs by their numbers."""
    first, second = _in_one_folder(a, run_a, run_b) if b is None else (_read(a, run_a), _read(b, run_b))
    before, after = _side(first, _longest(second)), _side(second, _longest(second))
    compared = analysis.compare(before.analysis, after.analysis, fail_above, before.flaws, after.flaws)
    sides = (before.analysis, after.analysis)
    damage = [line for side in sides for line in side.report.get("damage", [])]
    titles = {
        row["evidence"]: finding.title
        for side in sides
        for finding, row in zip(side.findings, side.report["findings"], strict=True)
    }
    return Comparison({"a": before.name, "b": after.name, **compared}, damage, titles)


class _Side(NamedTuple):
    name: str
    analysis: Analysis
    flaws: list[str]  # why its times may not be those of a whole job


def _read(run: Run, number: int | None) -> list[_Side]:
    """Reads plain traces, one run, or the runs of a folder's newest command. Each child process is a run."""
    if isinstance(run, Summary):
        return [_Side(_name(run._analysis), run._analysis, flaws_of(run._analysis))]
    folder, location = traces_or_runs(os.fspath(run)), shown_location(os.fspath(run))
    if isinstance(folder, RunFolder):
        runs = by_command(folder.runs)[-1] if number is None else [folder.run(number)]
        return _analysed(folder, runs, location if number is None and len(runs) == 1 else None)
    found = analyse_traces(PlainTraces(location, folder, None))
    if number is not None:
        raise ValueError(f"{location} holds plain traces, which have no runs to choose from")
    return [_Side(location, found, flaws_of(found))]


def _in_one_folder(run: Run, run_a: int | None, run_b: int | None) -> tuple[list[_Side], list[_Side]]:
    """By default B is the folder's newest command, and A is the one before B's."""
    if isinstance(run, Summary):
        raise ValueError("a Summary is one run; give a second one to compare it with")
    folder, location = traces_or_runs(os.fspath(run)), shown_location(os.fspath(run))
    if not isinstance(folder, RunFolder):
        _read(run, None)  # raises with the cause if it is no trace either
        raise ValueError(f"{location} holds plain traces; name a second folder or trace to compare them with")
    commands = by_command(folder.runs)
    after = commands[-1] if run_b is None else [folder.run(run_b)]
    position = next(at for at, runs in enumerate(commands) if any(one is after[0] for one in runs))
    if run_a is not None:
        before = [folder.run(run_a)]
        if not (after := [one for one in after if one is not before[0]]):
            raise ValueError(f"A and B are both run {run_a} of {location}; choose another with --run-b")
    elif position:
        before = commands[position - 1]
    elif len(commands) > 1:
        raise ValueError(f"{location} has no command before that of run {run_b}; choose A with --run-a")
    else:
        what = "one run" if len(folder.runs) == 1 else "the runs of one command"
        raise ValueError(f"{location} has only {what}; run the job again, or name a second folder")
    return _analysed(folder, before), _analysed(folder, after)


def _analysed(folder: RunFolder, runs: list[StoredRun], name: str | None = None) -> list[_Side]:
    found = [analyse_in(folder, run, None) for run in runs]
    return [_Side(name or _name(one), one, flaws_of(one)) for one in found]


def _name(found: Analysis) -> str:
    if found.traces:
        return shown_location(found.traces.location)
    facts = found.report["run"]
    return f"{facts['folder']}, run {facts['number']}" if facts else "no run"


def _longest(runs: list[_Side]) -> int:
    """Gives the position of the run that trained for longest."""
    seconds = [[(s.trains, s.steady_s) for s in run.analysis.streams] for run in runs]
    return max(range(len(runs)), key=lambda at: max(seconds[at], default=(False, 0.0)))


def _side(runs: list[_Side], position: int) -> _Side:
    """Picks one of a command's runs, which answers for the flaws of all."""
    chosen = runs[position if position < len(runs) else _longest(runs)]
    return chosen._replace(flaws=list(dict.fromkeys(flaw for run in runs for flaw in run.flaws)))
