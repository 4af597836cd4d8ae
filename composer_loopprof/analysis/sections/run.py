"""Which run this is, and the traces that it saved."""

from datetime import datetime, timezone

from ...store.names import shown_location
from ...store.runs import Run
from ..report import Report, RunName, TraceRow
from ..run import RunData
from ..status import job_state


def add_run(report: Report, data: RunData) -> None:
    runs, attempts = data.folder.runs, data.attempts[data.rank]
    header = data.streams[0].record.header if data.streams else attempts[-1].header
    report["run"] = {
        **run_name(runs, data.run),
        "folder": data.folder.shown,
        "host": header.host,
        "rank": data.rank,
        "ranks": data.ranks,
        "world_size": header.world_size,
        "attempts": len(attempts),
        "machine": header.machine,
    }
    report["state"] = job_state(data.statuses)
    report["error"] = data.error
    report["hang"] = data.hang.row if data.hang else None
    report["other_runs"] = [run_name(runs, other) for other in runs if other is not data.run]


def add_traces(report: Report, data: RunData) -> None:
    # With `overwrite`, a later cycle may have taken the file of an earlier one.
    latest = {shown_location(path): note for note in data.notes if (path := data.folder.locate(note))}
    report["traces"] = [
        TraceRow(path=path, stream=n.stream, rank=n.rank, steps=n.steps, partial=n.partial, reason=n.reason)
        for path, n in latest.items()
    ]


def run_name(runs: list[Run], run: Run) -> RunName:
    started = datetime.fromtimestamp(run.started, timezone.utc).isoformat(timespec="seconds")
    number = next(index for index, other in enumerate(runs, start=1) if other is run)
    return {"number": number, "name": run.header.title or run.header.run_name, "started": started}
