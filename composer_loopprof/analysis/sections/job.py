"""The job as a whole: its compiles, and where its wall time went."""

from collections.abc import Iterator

from ..compiles import compiles_in
from ..lifetime import PARTS, accounts_of, counts_on, total
from ..report import CompileRow, Lifetime, Report
from ..run import RunData


def add_compiles(report: Report, data: RunData) -> None:
    if data.streams and data.streams[0].record.header.start_up:  # older records do not say
        report["compiles"] = [
            CompileRow(stream=one.stream, step=one.step, seconds=one.seconds, reason=one.reason)
            for one in compiles_in(data.streams[0].record)
            if one.part != "eager"
        ]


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
