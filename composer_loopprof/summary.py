"""A run's results, from a folder or from the profiler that is writing it."""

import os
from collections.abc import Callable, Iterable, Iterator

from .analysis.digest import digest
from .analysis.ranks import RankSteps, peers_of
from .analysis.report import Report, empty_report, run_report, trace_report
from .analysis.streams import Stream, streams_of
from .analysis.warnings import fold_warnings, missing_ranks
from .finisher import finish_leftovers
from .store import trace_file
from .store.attempt import Attempt
from .store.folder import RunFolder
from .store.runs import Run
from .views.csv import render_csv
from .views.text import render_text
from .words import ranges

# Wraps the walk over the ranks, which takes a while when there are many.
Progress = Callable[[list[int]], Iterable[int]]


class Summary:
    """`str()` gives the text report, `to_dict()` the JSON one, and `to_csv()` the timings as a table."""

    def __init__(
        self, report: Report, streams: list[Stream] | None = None, ranks: dict[str, RankSteps] | None = None
    ) -> None:
        self._report = report
        self._streams = streams or []
        self._ranks = ranks or {}

    def to_dict(self) -> Report:
        return self._report

    def to_csv(self) -> str:
        return render_csv(self._report)

    def __str__(self) -> str:
        return render_text(self._report)

    __repr__ = __str__


def load(folder: str | os.PathLike[str], *, run: int | None = None, rank: int | None = None) -> Summary:
    """Reads a run folder (a path or an fsspec URL) or one trace file. Raises ValueError if it cannot.

    By default it shows the newest run, and the timings of its lowest rank.
    """
    return read(os.fspath(folder), run, rank, lambda ranks: ranks)


def read(location: str, run: int | None, rank: int | None, progress: Progress) -> Summary:
    if os.path.isfile(location):
        return Summary(trace_report(location, digest(trace_file.read(location))))
    opened = RunFolder(location)
    chosen = opened.run(run)
    opened.damage += finish_leftovers(opened.path, chosen)
    summary = _summarize(opened, chosen, rank, progress)
    summary.to_dict()["warnings"] += missing_ranks(list(chosen.by_rank()), chosen.header.world_size)
    return summary


def summarize(attempt: Attempt | None) -> Summary:
    """One rank's results, inside its training process: whatever goes wrong becomes a warning."""
    if attempt is None:
        return Summary(empty_report([]))
    try:
        opened = RunFolder(attempt.shown_folder, attempt.record.parents[1], only_rank=attempt.header.rank)
        own = [
            run
            for run in opened.runs
            if any(a.path == attempt.record for launch in run.launches for a in launch)
        ]
        if not own:
            raise ValueError(f"{attempt.record} has been removed")
        return _summarize(opened, own[0], attempt.header.rank, lambda ranks: ranks)
    except Exception as error:
        return Summary(empty_report([str(error) or type(error).__name__]))


def _summarize(folder: RunFolder, run: Run, rank: int | None, progress: Progress) -> Summary:
    attempts = run.by_rank()
    rank = min(attempts) if rank is None else rank
    if rank not in attempts:
        raise ValueError(f"the run has no record of rank {rank}; it has {ranges(attempts)}")
    shown = folder.record(attempts[rank])
    streams, warnings = streams_of(shown), {rank: shown.warnings}

    def each_rank() -> Iterator[list[Stream]]:
        for number in progress(list(attempts)):
            record = shown if number == rank else folder.record(attempts[number])
            warnings[number] = record.warnings
            yield streams if number == rank else streams_of(record)

    peers = peers_of(streams, list(attempts), each_rank()) if len(attempts) > 1 else {}
    notes = folder.notes(run)
    report = run_report(folder.shown, folder.runs, run, streams, rank, peers, notes, folder.locate)
    report["warnings"] = fold_warnings(warnings)
    report["damage"] = folder.damage
    return Summary(report, streams, {name: one.rank_steps() for name, one in peers.items()})
