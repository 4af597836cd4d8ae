"""The report: plain data that every view renders."""

from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from ..store.cycles import CycleNote
from ..store.runs import Run
from .findings import findings
from .operators import Digest, operator_tables
from .overhead import overhead
from .ranks import Peers
from .rules import gpu_idle_in_trace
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
    folder: str,
    runs: list[Run],
    run: Run,
    streams: list[Stream],
    rank: int,
    peers: dict[str, Peers],
    notes: list[CycleNote],
    locate: Callable[[CycleNote], str | None],
) -> Report:
    """`locate` gives the path of a cycle's trace, or None if it has been removed."""
    report = empty_report([])
    attempts = run.by_rank()
    header = attempts[rank][-1].header
    report["run"] = {
        **_identity(runs, run),
        "folder": folder,
        "host": header.host,
        "rank": rank,
        "ranks": list(attempts),
        "world_size": header.world_size,
        "attempts": len(attempts[rank]),
        "machine": header.machine,
    }
    report["other_runs"] = [_identity(runs, other) for other in runs if other is not run]
    digests = {s.name: [n.digest for n in notes if (n.rank, n.stream) == (rank, s.name)] for s in streams}
    for stream in streams:
        report["streams"][stream.name] = {**timings(stream), **operator_tables(digests[stream.name])}
    wall_s = sum(stream.wall_s for stream in streams)
    report["findings"] = [finding.to_dict(wall_s) for finding in findings(streams, digests, peers)]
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
    idle = gpu_idle_in_trace(digest["gpu"]) if digest["gpu"] else None
    return {
        **empty_report([]),
        "findings": [idle.to_dict(0)] if idle else [],
        "trace": {"path": path, "steps": digest["steps"], **operator_tables([digest])},
    }


def _identity(runs: list[Run], run: Run) -> dict[str, Any]:
    started = datetime.fromtimestamp(run.started, timezone.utc).isoformat(timespec="seconds")
    number = next(index for index, other in enumerate(runs, start=1) if other is run)
    return {"number": number, "name": run.header.run_name, "started": started}
