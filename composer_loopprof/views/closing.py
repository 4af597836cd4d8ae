"""What rank 0 prints when a call returns. Its tables come from running totals, so it is quick for any run."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from ..analysis.report import FindingRow
from ..analysis.results import Analysis
from ..analysis.streams import Stream
from ..phases import PHASES, goes_by_device
from ..store.names import absolute, is_url
from ..text import counted, duration, printable
from .memory import memory_lines
from .model import kernel_classes_line, lifetime_line, step_time, throughput_line
from .modules import modules_line
from .no_findings import without_findings
from .rollouts import rollout_lines
from .tables import bar, paragraph, percent, table
from .text import NOTABLY_LONGER, findings_section, limit_lines, not_checked_section

_FINDINGS_SHOWN = 3


class StreamTotals(NamedTuple):
    """A stream's seconds by phase. The GPU's cover the steps that it has finished."""

    steps: int
    host: list[float]
    device_steps: int
    device: list[float]
    step_definition: str = ""


def closing_words(
    streams: dict[str, StreamTotals],
    analysis: Analysis,
    saved_cycles: int,
    folder: str,
    trace_folder: str,
    world_size: int,
) -> str:
    report, lines = analysis.report, ["", "Where the time went"]
    for name, totals in sorted(streams.items(), key=lambda item: -sum(item[1].host))[:6]:
        stream = report["streams"].get(name, {})  # empty if the record was not read back
        extent = f"{counted(totals.steps, 'step')} in {duration(sum(totals.host))}"
        lines += paragraph(f"{name}: {extent}{step_time(stream)}")
        lines += paragraph(totals.step_definition, "  ", "  ")
        lines += _phases(totals, next((one for one in analysis.streams if one.name == name), None))
        lines += [
            *rollout_lines(name, stream),
            *throughput_line(stream),
            *kernel_classes_line(stream),
            *modules_line(stream.get("modules", [])),
        ]
    lines += memory_lines(analysis.memory)
    lines += lifetime_line(report.get("lifetime"))
    for section in filter(None, (limit_lines(analysis), _conclusion(analysis), not_checked_section(report))):
        lines += ["", *section]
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


def _conclusion(analysis: Analysis) -> list[str]:
    if findings := analysis.report["findings"]:
        lines, more = findings_section(findings[:_FINDINGS_SHOWN]), len(findings) - _FINDINGS_SHOWN
        return [*lines, f"  The full report has {counted(more, 'more finding')}."] if more > 0 else lines
    if analysis.report["streams"]:
        return paragraph(without_findings(analysis, lists_checks=False))
    # The record was not read back, and silence would pass for an all-clear.
    return ["Nothing was checked for this table. The full report says what to fix."]


def out_of_memory_words(finding: FindingRow, folder: str) -> str:
    """Gives the lines that follow the job's traceback."""
    lines = [
        "",
        f"loopprof: out of memory ({finding['subject']})",
        *paragraph(finding["evidence"], "  ", "  "),
    ]
    lines += paragraph(finding["advice"], "  -> ", "     ")
    return "\n".join([*lines, f"Full report:  loopprof report {shlex.quote(printable(folder))}"])


def _log_folder(folder: str, trace_folder: str) -> str:
    """Gives the nearest folder that holds both the run and its traces, which the tab needs to show both."""
    if is_url(folder):
        return folder if is_url(trace_folder) else trace_folder
    run, traces = (Path(os.path.normpath(absolute(path))) for path in (folder, trace_folder))
    if traces.is_relative_to(run):
        return folder
    # Never the root: TensorBoard would search the whole machine. The tab then says how to open each trace.
    return next((str(above) for above in run.parents[:-1] if traces.is_relative_to(above)), folder)


def _phases(totals: StreamTotals, stream: Stream | None) -> list[str]:
    """Ranks the phases by their time on the stream's clock.

    If the record of these steps was read back, the times per step are those that the findings give.
    """
    on_device = goes_by_device(totals.device_steps, totals.steps, sum(totals.device))
    seconds, steps = (totals.device, totals.device_steps) if on_device else (totals.host, totals.steps)
    in_steps = dict(zip(PHASES, seconds, strict=True))
    if stream and stream.step_count == totals.steps:
        in_steps, steps = stream.steady_phases, stream.step_count
    whole, rows = sum(seconds), []
    for time, phase, host in sorted(zip(seconds, PHASES, totals.host, strict=True), reverse=True):
        if max(time, host) >= 0.005 * whole > 0:
            per_step = duration(in_steps[phase] / steps) if steps and phase in in_steps else "-"
            side = [duration(host)] if on_device else []
            rows.append(
                [phase, duration(time), percent(time / whole), per_step, *side, bar(time / whole, 30)]
            )
    total, side = ("device", ["host"]) if on_device else ("total", [])
    header = ["phase", total, "share", "per step", *side, ""]
    lines = table(header, rows, left=(0, len(header) - 1))
    if steps and whole > NOTABLY_LONGER * sum(in_steps.values()):
        lines.append("  The times per step leave out what start-up and the profiler added.")
    return lines
