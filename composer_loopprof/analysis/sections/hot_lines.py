"""Each stream's slowest lines, from its stack samples."""

from collections.abc import Iterator

from ...phases import PHASES
from ...store.schema import ACTIVITY_UNKNOWN, INEXACT_SAMPLES, NO_GIL
from ...text import counted
from ..report import HotLine, Report
from ..run import RunData
from ..samples import Samples

LISTED = 30
# With fewer, a line's share may be off by more than 15 points.
_ENOUGH_SAMPLES = 40
_NOTABLE_WAIT = 0.05


def add_hot_lines(report: Report, data: RunData) -> None:
    for stream in data.streams:
        if rows := hot_lines_of(stream.stacks):
            report["streams"][stream.name]["hot_lines"] = rows


def hot_lines_of(samples: Samples) -> list[HotLine]:
    """Gives the largest lines, with a row for each phase that a line has."""
    rows = [
        HotLine(
            phase=phase,
            process="worker" if line.in_worker else "loop",
            file=line.file,
            line=line.line,
            function=line.function,
            source=line.source,
            calls=line.calls,
            seconds=line.seconds,
            waiting_s=line.waiting_s,
            samples=line.count,
        )
        for phase in PHASES
        for line in samples.in_phase(phase).lines()
    ]
    return sorted(rows, key=lambda row: -row["seconds"])[:LISTED]


def unseen_lines(report: Report, data: RunData) -> Iterator[str]:
    """Says where the stack samples saw less than usual."""
    if not data.streams:
        return
    tables = data.streams[0].record.tables
    count = len(tables["stack_samples"])
    events = data.streams[0].record.events
    if any(event.kind == NO_GIL for event in events):
        yield "Slow lines: stacks cannot be sampled safely without the GIL. Run the job with PYTHON_GIL=1."
        return
    if not count:
        yield "Slow lines: the run has no stack samples. Leave sample_stacks=True, and run for longer."
        return
    if count < _ENOUGH_SAMPLES:
        yield f"Slow lines: their times rest on only {counted(count, 'stack sample')}. Run it for longer."
    if (tables["stack_samples"]["activity"] == ACTIVITY_UNKNOWN).all():
        yield "Whether a line computes or waits: only Linux tells, in /proc."
    if sum(event.details["count"] for event in events if event.kind == INEXACT_SAMPLES) > count / 4:
        yield (
            "Exact lines: other threads of the job kept the interpreter busy, so short stretches, and "
            "the loop's wait for the GIL, count for the nearest torch call. Move that work to processes."
        )
    for stream in data.streams:
        waits = stream.stacks.in_rows(stream.is_usual & ~stream.is_first)
        waited_s = waits[waits.have(lambda one: one.waits_for_workers)].seconds
        if waited_s > _NOTABLE_WAIT * stream.wall_s and not stream.stacks.entries["in_worker"].any():
            yield (
                f"Lines in the workers of {stream.name}: the loop waits for them, and they sent no samples. "
                "Start persistent workers inside the profiled call, from a torch DataLoader."
            )
