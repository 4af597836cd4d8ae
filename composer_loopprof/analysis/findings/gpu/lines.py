"""The line at which the host holds up a GPU. A trace has at best the function; the stack samples have it."""

import numpy as np

from ....traces.call_sites import CallSite
from ...samples import Line, Samples
from ...stacks import Work
from ...streams import Stream

LEAST_SAMPLES = 3


def line_of_call(stream: Stream, source: CallSite, lost_s: float) -> Line | None:
    """Gives the user's line that stands out in the source's region.

    The GPU loses no more than the host spends in the call, so a much shorter line is another one.
    """
    samples = _in_region(stream, source).in_rows(stream.is_step & ~stream.is_start_up)
    samples = samples[samples.have(lambda one: one.is_users and one.work is not Work.MODEL)]
    for line in samples.lines()[:1]:
        if line.count >= LEAST_SAMPLES and 2 * line.seconds > max(samples.seconds, lost_s):
            return line
    return None


def _in_region(stream: Stream, source: CallSite) -> Samples:
    """Gives the samples in the phase, callback or marker that the trace has around the source."""
    names = [f"{label.name}.{label.event}" if label.event else label.name for label in stream.record.labels]
    region = source.name if source.name in names else source.region or "other"
    # A step's own time is the phase `other`.
    labels = [at for at, name in enumerate(names) if region == ("other" if name == "step" else name)]
    entries = stream.stacks.entries
    is_marker = any(stream.record.labels[at].kind == "marker" for at in labels)
    return stream.stacks[np.isin(entries["marker" if is_marker else "label"], labels)]
