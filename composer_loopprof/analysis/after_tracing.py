"""What the first trace of a GPU's kernels adds to all later steps, as CUPTI stays attached.

That time is the profiler's. No finding or comparison may charge it to the job.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..phases import LAUNCHING_PHASES, SLOWDOWN_AFTER_TRACING
from ..store.schema import HOST_PACED
from ..traces.digest import Digest

if TYPE_CHECKING:
    from .streams import Stream

_WINDOW = 20
_LEAST_STEPS = 4
_NOISE = 0.03
_ADDED_SHARE = SLOWDOWN_AFTER_TRACING / (1 + SLOWDOWN_AFTER_TRACING)
# A larger jump has another cause as well.
_MOST_MEASURED = 1.5 * SLOWDOWN_AFTER_TRACING
# A GPU that works for this much of a step still sets the pace.
_BUSY_SHARE = 0.9


def measured_share(stream: "Stream") -> float | None:
    """Gives the share of the launching phases that tracing added, by the steps before and after it.

    Returns None if too few steps came before the first trace.
    """
    is_calm = stream.is_usual & ~stream.is_traced
    after = np.flatnonzero(is_calm & stream.is_after_first_trace)
    if not len(after) or not stream.is_on_device:
        return 0.0
    before, after = np.flatnonzero((is_calm & ~stream.is_after_first_trace)[: after[0]]), after[:_WINDOW]
    if len(before) < _LEAST_STEPS:
        return None
    on_device = sum(stream.times.phase(phase) for phase in LAUNCHING_PHASES)
    earlier, later = np.take(on_device, before[-_WINDOW:]), np.take(on_device, after)
    # The very last steps count too, since a slowdown of the job's own may have set off the trace.
    earlier_s, later_s = max(np.median(earlier), np.median(earlier[-_LEAST_STEPS:])), np.median(later)
    if np.quantile(later, 0.25) <= (1 + _NOISE) * earlier_s:
        return 0.0
    launching_s = np.median(_on_both(stream, after, LAUNCHING_PHASES))
    added_s = min(later_s - earlier_s, launching_s * _MOST_MEASURED / (1 + _MOST_MEASURED))
    return float(max(0.0, added_s - _waits_for_workers_s(stream, after)) / later_s)


def estimated_s(stream: "Stream", digests: dict[str, Digest]) -> float:
    """Gives what tracing can have added to a usual step, where that could not be measured."""
    if stream.after_tracing_share is not None or not any(one.gpu_detail for one in digests.values()):
        return 0.0
    rows, digest = np.flatnonzero(stream.is_usual & stream.is_after_first_trace), digests[stream.name]
    if not digest.gpu_detail or not digest.steps:  # another stream was traced
        launching = stream.quantity(HOST_PACED)
        return 0.0 if launching is None else _ADDED_SHARE * float(np.median(launching[rows]))
    working_s = digest.gpu_detail.own_work_s / digest.steps
    if working_s >= _BUSY_SHARE * stream.median_step_s:
        return 0.0
    # Where the model has phases of its own, `other` is mostly the user's Python.
    has_model = stream.host.phase("forward").any()
    phases = [phase for phase in LAUNCHING_PHASES if phase != "other" or not has_model]
    launching_s = float(np.median(_on_both(stream, rows, phases)))
    return min(_ADDED_SHARE * launching_s, stream.median_step_s - working_s)


def _on_both(stream: "Stream", rows: np.ndarray, phases: Sequence[str]) -> np.ndarray:
    """Gives the time in each row that both host and GPU spent in the phases. No more can be launching."""
    return np.sum(
        [np.minimum(stream.times.phase(one), stream.host.phase(one))[rows] for one in phases], axis=0
    )


def _waits_for_workers_s(stream: "Stream", rows: np.ndarray) -> float:
    """Gives the mean wait for the loader's workers. While they set the pace, a slower host waits less."""
    waits = stream.times.phase("data")[rows] * ~stream.is_first[rows]
    return float(waits.mean()) if stream.loader.get("num_workers") else 0.0
