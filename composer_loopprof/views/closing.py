"""What rank 0 prints when a call returns. Its tables come from running totals, so it is quick for any run."""

import shlex
from typing import NamedTuple

from ..analysis.report import Report
from ..phases import PHASES
from ..text import counted, duration, printable
from .model import lifetime_line, throughput_line
from .modules import modules_line
from .tables import bar, paragraph, percent, table
from .text import findings_section


class StreamTotals(NamedTuple):
    """A stream's seconds by phase. The GPU's cover the steps that it has finished."""

    steps: int
    host: list[float]
    device_steps: int
    device: list[float]
    step_definition: str = ""


def closing_words(
    streams: dict[str, StreamTotals],
    report: Report,
    saved_cycles: int,
    folder: str,
    trace_folder: str,
    world_size: int,
) -> str:
    lines = ["", "Where the time went"]
    for name, totals in sorted(streams.items(), key=lambda item: -sum(item[1].host))[:6]:
        lines += paragraph(f"{name}: {counted(totals.steps, 'step')} in {duration(sum(totals.host))}")
        lines += paragraph(totals.step_definition, "  ", "  ")
        lines += _phases(totals)
        if stream := report["streams"].get(name):
            lines += [*throughput_line(stream), *modules_line(stream.get("modules", []))]
    lines += lifetime_line(report.get("lifetime"))
    if findings := report["findings"]:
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


def _phases(totals: StreamTotals) -> list[str]:
    """Ranks the phases by the GPU's time if most steps have it, and else by the host's."""
    on_device = 2 * totals.device_steps > totals.steps
    seconds, steps = (totals.device, totals.device_steps) if on_device else (totals.host, totals.steps)
    whole, rows = sum(seconds), []
    for time, phase, host in sorted(zip(seconds, PHASES, totals.host, strict=True), reverse=True):
        if max(time, host) >= 0.005 * whole > 0:
            per_step, side = duration(time / steps) if steps else "-", [duration(host)] if on_device else []
            rows.append(
                [phase, duration(time), percent(time / whole), per_step, *side, bar(time / whole, 30)]
            )
    total, side = ("device", ["host"]) if on_device else ("total", [])
    header = ["phase", total, "share", "per step", *side, ""]
    return table(header, rows, left=(0, len(header) - 1))
