"""A run's results, from a folder or from the profiler that is writing it."""

import os
from functools import partial
from pathlib import Path

from .analysis.dumps import analyse_dumps
from .analysis.plain_traces import PlainTraces
from .analysis.report import Report, empty_report
from .analysis.results import Analysis, analyse_run, analyse_traces
from .analysis.run import Progress, RunData
from .analysis.sections.warnings import missing_ranks
from .analysis.snapshots import analyse_snapshot
from .imports import own_imports
from .masking import masked_text
from .store.attempt import Attempt
from .store.dumps import dumps_in, is_dump
from .store.folder import RunFolder
from .store.pickles import is_pickle
from .store.runs import Run
from .traces.folder import traces_or_runs
from .traces.helper import finish_leftovers
from .views.csv import render_csv
from .views.notebook import in_a_frame
from .views.text import render_text


class Summary:
    """The report of one run. `load` and `Profiler.summary` return one, and `str()` gives it as text.

    A notebook shows it as a page. docs/report.md describes its keys and columns.

    Example:
        >>> summary = load("loopprof_run")
        >>> print(summary)
        >>> summary.to_dict()["streams"]["train"]["step"]["p50_s"]
        >>> Path("report.html").write_text(summary.to_html(), encoding="utf-8")
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    def to_dict(self) -> Report:
        """Returns the whole report as plain data, as `loopprof report --format json` prints it."""
        return self._analysis.report

    def to_csv(self) -> str:
        """Returns the timings of all streams as one CSV table.

        Example:
            >>> Path("timings.csv").write_text(summary.to_csv(), encoding="utf-8")
        """
        return render_csv(self.to_dict())

    def to_html(self) -> str:
        """Returns the report as one page, which holds the newest traces and needs no network."""
        with own_imports():
            from .views.html import render_html  # a training process seldom needs its template engine

        return render_html(self._analysis)

    def _repr_html_(self) -> str:
        return in_a_frame(self.to_html(), str(self))

    def __str__(self) -> str:
        return render_text(self._analysis)

    __repr__ = __str__


def load(folder: str | os.PathLike[str], *, run: int | None = None, rank: int | None = None) -> Summary:
    """Reads the results of a run, which may still be going.

    Args:
        folder: A run folder, as a path or an fsspec URL, one trace file, a folder of them, a
            snapshot of torch's CUDA allocator, or a folder of flight recorder dumps.
        run: Which of the folder's runs, counted from 1. The default is the newest.
        rank: Whose timings to show. The default is the lowest rank's. All are searched for stragglers.

    Returns:
        The run's `Summary`.

    Raises:
        ValueError: If there is no such run or rank, or it cannot be read.

    Example:
        >>> for finding in load("loopprof_run").to_dict()["findings"]:
        ...     print(finding["evidence"], finding["advice"])
    """
    return Summary(analyse(os.fspath(folder), run, rank))


def analyse(
    location: str, run: int | None, rank: int | None, progress: Progress = iter, gpu_memory: int | None = None
) -> Analysis:
    """Does the work of `load`, for the commands and the TensorBoard tab."""
    path = Path(os.path.expanduser(location))
    if dumps := dumps_in(path):
        return analyse_dumps(location, dumps, progress)
    if is_dump(path):
        raise ValueError(
            f"{location} is one rank's flight recorder dump; give the folder that has those of all"
        )
    if path.is_file() and path.suffix != ".json" and is_pickle(path):
        return analyse_snapshot(path, gpu_memory)
    found = traces_or_runs(location)
    if isinstance(found, RunFolder):
        return analyse_in(found, found.run(run), rank, progress, gpu_memory)
    if found == [os.path.expanduser(location)]:
        return analyse_traces(PlainTraces(found[0], found, None), gpu_memory)
    return analyse_traces(PlainTraces(location, found, rank, progress), gpu_memory)


def analyse_in(
    opened: RunFolder, chosen: Run, rank: int | None, progress: Progress = iter, gpu_memory: int | None = None
) -> Analysis:
    """Analyses one run of a folder."""
    opened.damage += finish_leftovers(opened.path, chosen)
    data = RunData(opened, chosen, rank, progress)
    analysis = analyse_run(data, gpu_memory)
    analysis.report["warnings"] += missing_ranks(data.ranks, chosen.header.world_size)
    analysis.of_rank = partial(analyse_in, opened, chosen, gpu_memory=gpu_memory)
    return analysis


def failed(error: Exception) -> Analysis:
    """Gives a report that holds only the error, as a warning."""
    return Analysis(empty_report([masked_text(str(error)) or type(error).__name__]))


def summarize(attempt: Attempt | None) -> Summary:
    """Reads one rank's results inside its training process. Whatever goes wrong becomes a warning."""
    if attempt is None:
        return Summary(Analysis(empty_report([])))
    try:
        opened = RunFolder(attempt.shown_folder, attempt.record.parents[1], only_rank=attempt.header.rank)
        for run in opened.runs:
            if any(file.path == attempt.record for launch in run.launches for file in launch):
                # Reading an earlier attempt's traces would hold up the job.
                return Summary(analyse_run(RunData(opened, run, attempt.header.rank, reads_traces=False)))
        raise ValueError(f"{attempt.record} has been removed")
    except Exception as error:
        return Summary(failed(error))
