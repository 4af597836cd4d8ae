"""The job as a whole: its compiles, and where its wall time went."""

from collections.abc import Iterator

from ...text import counted, duration
from ..compiles import compiles_in
from ..lifetime import PARTS, accounts_of, counts_on, total
from ..report import CompileRow, Lifetime, Report
from ..run import RunData
from ..tables import Column, Table


def add_compiles(report: Report, data: RunData) -> None:
    if data.streams and data.streams[0].record.header.start_up:  # or else compiles were not watched either
        report["compiles"] = [
            CompileRow(stream=one.stream, step=one.step, seconds=one.seconds, reason=one.reason)
            for one in compiles_in(data.streams[0].record)
            if one.part != "eager"
        ]


def compile_tables(report: Report) -> Iterator[Table]:
    columns = [
        Column("compile", "reason"),
        Column("time", "seconds", "seconds"),
        Column("at step", "step", "step"),
    ]
    line = {"name": "reason", "count": "count", "total_s": "seconds", "min_step": "step", "max_step": "step"}
    compiles = report.get("compiles") or []
    for stream in dict.fromkeys(row["stream"] for row in compiles):
        own = [row for row in compiles if row["stream"] == stream]
        whole_s = sum(row["seconds"] for row in own)
        note = f"torch.compile: {counted(len(own), 'compile')} in {duration(whole_s)}."
        rows = [{**row, "count": 1} for row in own]
        # One may come from a stream that has no row, as when the job is killed in its first step.
        owner = stream if stream in report["streams"] else None
        yield Table("Compiles", owner, columns, rows, "seconds", {"compile": line}, note)


def add_lifetime(report: Report, data: RunData) -> None:
    accounts = accounts_of(data.streams)
    if wall_s := total(accounts):
        parts = {part: total(accounts, part) for part in PARTS}
        report["lifetime"] = Lifetime(wall_s=wall_s, goodput=parts["steps"] / wall_s, parts=parts)


def unseen_repeats(report: Report, data: RunData) -> Iterator[str]:
    if not all(counts_on(attempt.header) for attempt in data.attempts[data.rank][1:]):
        yield (
            "Repeated steps: the job was restarted, and its loop does not say at which step it resumed. "
            "So all of its steps count toward goodput."
        )
