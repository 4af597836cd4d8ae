"""What the profiler cost the run."""

import numpy as np

from ..words import PHASES
from .streams import Stream

# Opening, closing and writing a row costs about as much as this many spans.
_SPANS_PER_ROW = 12
# A span is timed in a tight loop. With cold caches and a host's wrappers it costs 3 to 10 times that.
_IN_A_REAL_LOOP = 5
_WINDOW = 20


def overhead(streams: list[Stream]) -> dict[str, float | None]:
    wall = sum(stream.wall_s for stream in streams)
    saving = sum(
        float(stream.phases[:, PHASES.index("profiler")].sum(dtype=np.float64)) for stream in streams
    )
    timing = _IN_A_REAL_LOOP * sum(
        (float(stream.rows["spans"].sum()) + _SPANS_PER_ROW * len(stream.rows))
        * stream.record.header.span_cost_s
        for stream in streams
    )
    slowed = [seconds for seconds in map(_slowed_by_tracing, streams) if seconds is not None]
    total = saving + timing + sum(slowed)
    return {
        "total_s": total,
        "share": total / wall if wall else None,
        "saving_s": saving,
        "traced_steps_s": sum(slowed) if slowed else None,
        "timing_s": timing,
        "slower_after_cycle": _slower_after_cycle(streams[0]) if streams else None,
    }


def _slowed_by_tracing(stream: Stream) -> float | None:
    steps = stream.is_step & ~stream.is_first
    traced, untraced = stream.seconds[steps & stream.is_traced], stream.seconds[steps & ~stream.is_traced]
    if not len(traced) or not len(untraced):
        return None
    return max(0.0, float(np.median(traced) - np.median(untraced))) * len(traced)


def _slower_after_cycle(stream: Stream) -> float | None:
    """By what share steps stay slower after the first cycle, as CUPTI can cause. None if they do not."""
    traced = np.flatnonzero(stream.is_traced)
    if not len(traced):
        return None
    usual = np.flatnonzero(stream.is_step & ~stream.is_traced & ~stream.is_first)
    before, after = (
        stream.seconds[usual[usual < traced[0]][-_WINDOW:]],
        stream.seconds[usual[usual > traced[0]]],
    )
    if len(before) < 5 or len(after) < 5:
        return None
    # Right after it and for good, and beyond the steps' own spread.
    level = min(np.percentile(after[:_WINDOW], 25), np.percentile(after, 25))
    if level < 1.05 * np.percentile(before, 75):
        return None
    return float(np.median(after[:_WINDOW]) / np.median(before) - 1)
