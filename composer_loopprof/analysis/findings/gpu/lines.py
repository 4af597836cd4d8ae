"""The line at which the host holds up a GPU. A trace has at best the function; the stack samples have it."""

from dataclasses import replace

import numpy as np

from ....traces.callers import Source
from ...samples import Line, Samples
from ...stacks import Work
from ...streams import Stream
from ..base import Finding
from ..places import describe
from .traced import Traced

_LEAST_SAMPLES = 3


def with_line(finding: Finding, traced: Traced, source: Source | None) -> Finding:
    """Adds the line of a call in which the host stood still, or else says how to see it."""
    if not source:
        return finding
    lost_s = min(source.seconds * traced.scale, finding.seconds)
    line = _longest_line(traced.stream, source, lost_s) if traced.stream else None
    if line and (not finding.where or finding.where["function"] == line.function):
        remark = f" The stack samples find the host {describe(replace(line, waiting_s=None))}."
        return replace(finding, where=line.where, remarks=finding.remarks + remark)
    if finding.where:
        return finding
    setting = "torch_prof_with_stack=True" if traced.stream else "with_stack=True in torch.profiler"
    return replace(finding, advice=f"{finding.advice} To see the line, set {setting}.")


def _longest_line(stream: Stream, source: Source, lost_s: float) -> Line | None:
    """Gives the user's line that stands out in the source's region.

    The GPU loses no more than the host spends in the call, so a much shorter line is another one.
    """
    samples = _in_region(stream, source).in_rows(stream.is_step & ~stream.is_start_up)
    samples = samples[samples.have(lambda one: one.is_users and one.work is not Work.MODEL)]
    for line in samples.lines()[:1]:
        if line.count >= _LEAST_SAMPLES and 2 * line.seconds > max(samples.seconds, lost_s):
            return line
    return None


def _in_region(stream: Stream, source: Source) -> Samples:
    """Gives the samples in the phase, callback or marker that the trace has around the source."""
    names = [f"{label.name}.{label.event}" if label.event else label.name for label in stream.record.labels]
    region = source.name if source.name in names else source.region or "other"
    # A step's own time is the phase `other`.
    labels = [at for at, name in enumerate(names) if region == ("other" if name == "step" else name)]
    entries = stream.samples.entries
    is_marker = any(stream.record.labels[at].kind == "marker" for at in labels)
    return stream.samples[np.isin(entries["marker" if is_marker else "label"], labels)]
