"""What the profiler cost the run."""

import numpy as np

from ...traces.digest import Digest
from ..after_tracing import estimated_s
from ..report import Report
from ..run import RunData
from ..streams import Stream

# Opening, closing and writing a row costs about as much as this many spans.
_SPANS_PER_ROW = 12
# A span is timed in a tight loop. With cold caches and a host's wrappers it costs 3 to 10 times that.
_IN_A_REAL_LOOP = 5
# A stack sample takes the GIL from the loop twice, and is turned into a record's entry. See performance.md.
_SAMPLE_S = 0.00045
_WINDOW = 20
# The helper process saves a trace during the next steps, and may take a core from them.
_STEPS_AFTER_CYCLE = 2


def add_overhead(report: Report, data: RunData) -> None:
    streams = data.streams
    wall = sum(stream.wall_s for stream in streams)
    saving = sum(float(stream.times.phase("profiler").sum(dtype=np.float64)) for stream in streams)
    timing = _IN_A_REAL_LOOP * sum(
        (float(stream.rows["spans"].sum()) + _SPANS_PER_ROW * len(stream.rows))
        * stream.record.header.span_cost_s
        for stream in streams
    )
    slowed = [seconds for seconds in map(_slowed_by_tracing, streams) if seconds is not None]
    events = streams[0].record.events if streams else []
    at_ends = [event.seconds for event in events if event.kind == "overhead"]
    sampling = _SAMPLE_S * len(streams[0].record.tables["stack_samples"]) if streams else 0.0
    lasting = sum(_slowed_for_good(stream, data.digests) for stream in streams)
    total = saving + timing + sampling + sum(slowed) + lasting + sum(at_ends)
    report["overhead"] = {
        "total_s": total,
        "share": total / (wall + sum(at_ends)) if wall else None,
        "saving_s": saving,
        "traced_steps_s": sum(slowed) if slowed else None,
        "after_tracing_s": lasting or None,
        "start_and_end_s": sum(at_ends) if at_ends else None,
        "timing_s": timing,
        "sampling_s": sampling or None,
        "slower_after_cycle": _slower_after_cycle(streams[0]) if streams else None,
    }


def _slowed_by_tracing(stream: Stream) -> float | None:
    """The seconds that tracing added to steps, or None if no cycle can be told from start-up.

    Each cycle is set against the untraced steps around it. Data wait is left out, because a loader is often
    slow at an epoch's start, where most cycles are.
    """
    steps = np.flatnonzero(stream.is_step & ~stream.has_compiled)
    seconds = (stream.without_profiler - stream.times.phase("data"))[steps]
    is_traced, is_start_up = stream.is_traced[steps], stream.is_start_up[steps]
    untraced, traced = np.flatnonzero(~is_traced & ~is_start_up), np.flatnonzero(is_traced)
    if not len(traced) or not len(untraced):
        return None
    added: list[float] = []
    afterwards_s = 0.0
    for cycle in np.split(traced, np.flatnonzero(np.diff(traced) > 1) + 1):
        place = int(np.searchsorted(untraced, cycle[0]))
        if place and not is_start_up[cycle[0] - 1 : cycle[-1] + 1].any():
            sides = (untraced[:place][-_WINDOW:], untraced[place:][:_WINDOW])
            usual_s = max(np.median(seconds[side]) for side in sides if len(side))
            added.extend(seconds[cycle] - usual_s)
            following = sides[1][:_STEPS_AFTER_CYCLE]
            # The helper's work grows with the trace as the export's does. Any more is the job's own.
            export_s = stream.times.phase("profiler")[steps[cycle[0]] : steps[cycle[-1]] + 2].sum()
            afterwards_s += float(np.clip((seconds[following] - usual_s).sum(), 0, export_s))
    if not added:
        return None
    return min(max(0.0, float(np.median(added))) * len(traced), float(seconds[traced].sum())) + afterwards_s


def _slowed_for_good(stream: Stream, digests: dict[str, Digest]) -> float:
    """The seconds that a GPU's first trace added to the steps after it: measured, or else estimated."""
    later_steps = int((stream.is_step & stream.is_after_first_trace).sum())
    return float(np.sum(stream.added_after_tracing())) + estimated_s(stream, digests) * later_steps


def _slower_after_cycle(stream: Stream) -> float | None:
    """By what share steps stay slower after the first cycle, as CUPTI can cause. None if they do not."""
    traced = np.flatnonzero(stream.is_traced)
    if not len(traced):
        return None
    usual = np.flatnonzero(stream.is_usual & ~stream.is_traced & ~stream.is_first)
    before, after = (
        stream.times.seconds[usual[usual < traced[0]][-_WINDOW:]],
        stream.times.seconds[usual[usual > traced[0]]],
    )
    if len(before) < 5 or len(after) < 5:
        return None
    # Right after it and for good, and beyond the steps' own spread.
    level = min(np.percentile(after[:_WINDOW], 25), np.percentile(after, 25))
    if level < 1.05 * np.percentile(before, 75):
        return None
    return float(np.median(after[:_WINDOW]) / np.median(before) - 1)
