"""Stalls that B has and A has not. The means of the usual steps leave them out, or take them for noise."""

import numpy as np

from ...phases import PHASES
from ..costs import Cost
from ..patterns import LEAST_SINGLE_S
from ..streams import Stream
from .series import Change, judged, work_of

# One stall may be an accident, so it counts only if it adds this much to the run.
_SINGLE_SHARE = 0.25
# The same stalls differ by this much between two runs, if only because those end at different steps.
_GROWTH = 1.25


def new_stalls(compared: Change, before: Stream, after: Stream) -> Change | None:
    """Gives their `count`, their main `phase`, and the `share` of A's time that they add."""
    units = [s.step_count * work for s, work in zip((before, after), work_of(compared), strict=True)]
    added_s, is_stall = {}, np.zeros(len(after.rows), bool)
    for phase in compared["phases"]:
        stalls = [_stalls(stream, phase) for stream in (before, after)]
        a_s, b_s = (float(one.sum()) / count for one, count in zip(stalls, units, strict=True))
        if b_s > _GROWTH * a_s:
            # Work that has moved from each step to a few is not new.
            rest_s = [
                _rest_s(s, phase, own) / n for s, own, n in zip((before, after), stalls, units, strict=True)
            ]
            if (seconds := b_s - a_s + min(0.0, rest_s[1] - rest_s[0])) > 0:
                added_s[phase] = seconds
                is_stall |= stalls[1] > 0
    share = sum(added_s.values()) / (before.steady_s / units[0] or judged(compared)["a_s"])
    if not added_s or (is_stall.sum() == 1 and share < _SINGLE_SHARE):
        return None
    return {
        "count": int(is_stall.sum()),
        "phase": max(added_s, key=added_s.__getitem__),
        "share": share,
        "is_checked_in_a": bool(after.is_step[: is_stall.argmax()].sum() < before.step_count),
    }


def _stalls(stream: Stream, phase: str) -> np.ndarray:
    """Gives the seconds in each row of a phase's rare spikes, late compiles, and pauses between steps."""
    cost = Cost(stream, "phase", phase, phase, stream.times.phases[:, PHASES.index(phase)])
    extra = cost.seconds - np.median(cost.usual) * stream.is_step
    is_long = extra >= max(LEAST_SINGLE_S, 3 * stream.median_step_s)
    stalls = np.where(is_long & (stream.has_compiled | ~stream.is_step) & ~stream.is_start_up, extra, 0.0)
    if cost.spikes and not cost.has_frequent_spikes:
        stalls[cost.spikes.rows] = cost.spikes.extra
    return stalls


def _rest_s(stream: Stream, phase: str, stalls: np.ndarray) -> float:
    return stream.steady_part_s(stream.times.phase(phase) - stalls)
