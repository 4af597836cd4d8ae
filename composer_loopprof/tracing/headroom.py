"""Whether a step's host has time to spare, judged without a trace.

The device clock cuts a step into intervals, one for each stretch of a phase. The depth of the GPU's queue is
how far the GPU is behind: the time from recording an event until the GPU reaches it.
"""

from dataclasses import dataclass

from ..phases import LAUNCHING_PHASES, PHASES, SLOWDOWN_AFTER_TRACING

# CUDA queues about 1,000 launches. In a queue this deep, each takes the GPU longer than it takes a host.
_DEEP_S = 0.05
_EMPTY_S = 0.001
# A host that sets the pace leaves only its last few kernels in the queue.
_SHALLOW_S, _SHALLOW_SHARE = 0.005, 0.1
_LAUNCHING = frozenset(map(PHASES.index, LAUNCHING_PHASES))


@dataclass(slots=True)
class Headroom:
    """Sums up the intervals of one step."""

    step_s: float = 0.0
    # The time in which the GPU ran each kernel about as soon as it was launched.
    host_paced_s: float = 0.0
    _longest_host_paced_s: float = 0.0
    _launching_s: float = 0.0
    _uncovered_delay_s: float = 0.0
    _queue_ran_empty: bool = False

    def add(self, phase: int, host_s: float, device_s: float, depth_s: float) -> None:
        """Adds an interval, with the depth of the queue at its end."""
        self.step_s += device_s
        self._queue_ran_empty |= depth_s <= _EMPTY_S
        depth_at_start_s = depth_s + host_s - device_s
        if phase not in _LAUNCHING or min(depth_at_start_s, depth_s) >= _DEEP_S:
            return
        # The host may have waited for earlier work, unless some of that is still in the queue.
        launching_s = host_s if depth_s > max(device_s, _EMPTY_S) else min(host_s, device_s)
        self._launching_s += launching_s
        self._uncovered_delay_s += max(0.0, SLOWDOWN_AFTER_TRACING * launching_s - depth_s)
        if depth_s <= min(_SHALLOW_S, _SHALLOW_SHARE * launching_s):
            self.host_paced_s += launching_s
            self._longest_host_paced_s = max(self._longest_host_paced_s, launching_s)

    @property
    def lasting_cost_s(self) -> float:
        """Estimates how much longer the step would take with CUPTI attached."""
        if self._queue_ran_empty:
            return self._uncovered_delay_s
        # Work that stays queued from step to step absorbs a delay only once, so launching must also fit into
        # a step. Such a queue is left by a host that barely keeps up, or by waiting for another rank.
        return max(self._uncovered_delay_s, (1 + SLOWDOWN_AFTER_TRACING) * self._launching_s - self.step_s)

    @property
    def may_hide_a_wait(self) -> bool:
        """Whether the step is nearly one interval, which a `loss.item()` at its end would explain as well."""
        return self._longest_host_paced_s > 0.9 * self.step_s
