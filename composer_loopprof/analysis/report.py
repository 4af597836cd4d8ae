"""The report: plain data that every view renders."""

from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from ..store.cycles import CycleNote
from ..store.runs import Run
from .operators import Digest, operator_tables
from .overhead import overhead
from .streams import Stream
from .timings import timings

REPORT_FORMAT = 1

Report = dict[str, Any]


def empty_report(warnings: list[str]) -> Report:
    return {
        "format": REPORT_FORMAT,
        "run": None,
        "streams": {},
        "findings": [],
        "traces": [],
        "warnings": warnings,
    }


def run_report(
    runs: list[Run],
    run: Run,
    streams: list[Stream],
    rank: int,
    notes: list[CycleNote],
    locate: Callable[[CycleNote], str | None],
) -> Report:
    """`locate` gives the path of a cycle's trace, or None if it has been removed."""
    report = empty_report(list(streams[0].record.warnings) if streams else [])
    attempts = run.by_rank()
    header = attempts[rank][-1].header
    report["run"] = {
        **_identity(runs, run),
        "host": header.host,
        "rank": rank,
        "ranks": list(attempts),
        "world_size": header.world_size,
        "attempts": len(attempts[rank]),
        "machine": header.machine,
    }
    report["other_runs"] = [_identity(runs, other) for other in runs if other is not run]
    for stream in streams:
        digests = [note.digest for note in notes if (note.rank, note.stream) == (rank, stream.name)]
        report["streams"][stream.name] = {**timings(stream), **operator_tables(digests)}
    # With `overwrite`, a later cycle may have taken the file of an earlier one.
    latest = {path: note for note in notes if (path := locate(note))}
    report["traces"] = [
        {
            "path": path,
            "stream": n.stream,
            "rank": n.rank,
            "steps": n.steps,
            "partial": n.partial,
            "reason": n.reason,
        }
        for path, n in latest.items()
    ]
    report["overhead"] = overhead(streams)
    return report


def trace_report(path: str, digest: Digest) -> Report:
    """For a trace file on its own."""
    return {
        **empty_report([]),
        "trace": {"path": path, "steps": digest["steps"], **operator_tables([digest])},
    }


def _identity(runs: list[Run], run: Run) -> dict[str, Any]:
    started = datetime.fromtimestamp(run.started, timezone.utc).isoformat(timespec="seconds")
    number = next(index for index, other in enumerate(runs, start=1) if other is run)
    return {"number": number, "name": run.header.run_name, "started": started}
