"""What rank 0 prints when a call returns. Its tables come from running totals, so it is quick for any run."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from ..analysis.report import Report
from ..phases import PHASES
from ..store.attempt import absolute
from ..store.names import is_url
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
    elif report["streams"]:
        lines += ["No finding. The full report says what bounds the job, and what was not checked."]
    else:  # the record was not read back, and silence would pass for an all-clear
        lines += ["The full report says what to fix."]
    if world_size > 1:
        alone = (
            f"This is rank 0 of {world_size:,}, which may wait for another. The full report compares them."
        )
        lines += ["", *paragraph(alone)]
    logdir = _log_folder(folder, trace_folder) if saved_cycles else folder
    lines += [
        "",
        f"Full report:  loopprof report {shlex.quote(printable(folder))}",
        f"{counted(saved_cycles, 'trace') + ':':<13} tensorboard --logdir {shlex.quote(printable(logdir))}",
    ]
    return "\n".join(lines)


def _log_folder(folder: str, trace_folder: str) -> str:
    """Gives the nearest folder that holds both the run and its traces, which the tab needs to show both."""
    if is_url(folder):
        return folder if is_url(trace_folder) else trace_folder
    run, traces = (Path(os.path.normpath(absolute(path))) for path in (folder, trace_folder))
    if traces.is_relative_to(run):
        return folder
    # Never the root: TensorBoard would search the whole machine. The tab then says how to open each trace.
    return next((str(above) for above in run.parents[:-1] if traces.is_relative_to(above)), folder)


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
