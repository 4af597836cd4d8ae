"""What rank 0 prints when a call returns. It is made from running totals, so it is quick for any run."""

import shlex

from ..analysis.report import FindingRow
from ..phases import PHASES
from ..text import counted, duration, printable
from .tables import bar, paragraph, percent, table
from .text import findings_section


def closing_words(
    streams: dict[str, tuple[int, list[float]]],
    findings: list[FindingRow],
    saved_cycles: int,
    folder: str,
    trace_folder: str,
    world_size: int,
) -> str:
    """`streams` holds each stream's steps and its seconds by phase."""
    lines = ["", "Where the time went"]
    for name, (steps, seconds) in sorted(streams.items(), key=lambda item: -sum(item[1][1]))[:6]:
        wall = sum(seconds)
        rows = [
            [
                phase,
                duration(time),
                percent(time / wall),
                duration(time / steps) if steps else "-",
                bar(time / wall, 30),
            ]
            for time, phase in sorted(zip(seconds, PHASES, strict=True), reverse=True)
            if time >= 0.005 * wall > 0
        ]
        lines += paragraph(f"{name}: {counted(steps, 'step')} in {duration(wall)}")
        lines += table(["phase", "total", "share", "per step", ""], rows, left=(0, 4))
    if findings:
        lines += ["", *findings_section(findings[:3])]
    if world_size > 1:
        alone = (
            f"This is rank 0 of {world_size:,}, which may wait for another. The full report compares them."
        )
        lines += ["", *paragraph(alone)]
    logdir = folder if trace_folder.startswith(folder) or not saved_cycles else trace_folder
    lines += [
        "",
        f"Full report:  loopprof report {shlex.quote(printable(folder))}",
        f"{counted(saved_cycles, 'trace') + ':':<13} tensorboard --logdir {shlex.quote(printable(logdir))}",
    ]
    return "\n".join(lines)
