"""Which of the cycles that `auto_schedule` offers are taken.

Ranks decide alone, and come to the same answer because they read the same evidence. They wait for each other
in every step, so a run of steps takes equally long on all of them, whichever rank was the slow one. Only the
depth of a GPU's queue is a rank's own: one that has time to spare may trace while a slower one does not.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from ..phases import GENERATE, ROLLOUT, SLOWDOWN_AFTER_TRACING
from ..record.labels import PHASE, PROFILER
from ..record.passes import Pass
from ..record.timeline import Row
from ..schedule import ACTIVE, ACTIVE_AND_SAVE, SKIP, WARMUP, AutoSchedule, ProfilerAction
from ..store.schema import BETWEEN_STEPS, COMPILED, TRACED
from .headroom import Headroom

_CYCLE = (WARMUP, ACTIVE_AND_SAVE)
# The second step shows how one step leaves a GPU idle in the next.
_GPU_CYCLE = (WARMUP, ACTIVE, ACTIVE_AND_SAVE)
_RECENT_STEPS = 32
# Start-up is over when this many steps have had no compile, and their second half was not much quicker.
_CALM_STEPS = 4
_SPEED_UP = 1.5
_NOISE_NS = 250_000_000
# A job that never calms down gets its trace all the same.
_LONGEST_START_UP = 256
# The other ranks wait in these steps for the one that is slowest to save its trace.
_STEPS_AFTER_CYCLE = 2
# Cycles get this much of the budget. The rest is for timing each step and for stack samples, whose measured
# cost cannot be used: it differs between ranks, and they would disagree.
_CYCLES_SHARE = 0.5
_CHECKPOINT = PHASE["checkpoint"].phase
# An estimate of the lasting cost cannot tell less than this share from none.
_LEAST_LASTING_SHARE = 0.005
# In fewer steps, a wait for the loader may only be its workers starting.
_STEPS_TO_JUDGE_LOADER = 16
# A step that calls one model this often for each backward pass, and modules this often in all, decodes or
# acts in a loop. Its trace may take many times as long as the step, so even the first is held to the budget.
_MANY_REPEATS, _MANY_CALLS = 16, 1_000
# About what it takes to record, stop and export the operators and allocations of one module's call.
_NS_PER_CALL = 300_000


@dataclass
class _History:
    """One stream's steps, in nanoseconds."""

    steps: int = 0
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))
    compiled_at: int = 0
    has_trace: bool = False
    expected_cycle_ns: int = 0  # where its steps call a model over and over
    cooldown_steps: int = 0  # that still count for the latest cycle
    # The latest cycle that was taken, as the action of each of its steps.
    actions: dict[int, ProfilerAction] = field(default_factory=dict)
    # The steps that a GPU has finished, each with the seconds that it waited for the loader's workers.
    on_gpu: deque[tuple[Headroom, float]] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))


class Pacing:
    """Measures what each cycle adds to the steps around it, and holds the sum to a share of the run.

    Args:
        read_utilization: Gives the percent of the time for which the GPU has lately been busy, if known.
        left_out: Is given the stream and the estimated share of each cycle whose lasting cost is too high.
    """

    def __init__(
        self, read_utilization: Callable[[], float | None], left_out: Callable[[str, float], None]
    ) -> None:
        self._read_utilization, self._left_out = read_utilization, left_out
        self._streams: defaultdict[int, _History] = defaultdict(_History)
        self._run_ns = 0
        self._earlier_cycles_ns = self._latest_cycle_ns = 0.0

    def action(
        self, schedule: AutoSchedule, pass_: Pass, on_gpu: bool, attaches_cupti: bool
    ) -> ProfilerAction:
        """Gives the action of the pass's next step. `attaches_cupti` tells whether a cycle would do that."""
        history, step = self._streams[pass_.gap.stream], pass_.steps_before + pass_.steps
        if step in history.actions:
            return history.actions[step]
        cycle: tuple[ProfilerAction, ...] = _GPU_CYCLE if on_gpu else _CYCLE
        # The last step is left out: its batch may be small, and it often evaluates and saves.
        room = 0 if pass_.planned_steps is None else pass_.planned_steps - pass_.steps - 1
        if not history.has_trace and not history.actions and 0 < room <= len(cycle):
            cycle = cycle[-room:]
        elif not (
            schedule.action_at(step) is WARMUP
            and self._is_affordable(history, schedule.budget)
            and (not attaches_cupti or self._has_time_to_spare(history, pass_.name, schedule.budget))
        ):
            return SKIP
        self._earlier_cycles_ns += max(0.0, self._latest_cycle_ns)
        self._latest_cycle_ns, history.actions = 0.0, dict(enumerate(cycle, step))
        return cycle[0]

    def keeps_cycle(self, schedule: AutoSchedule, pass_: Pass, calls: int, repeats: float) -> bool:
        """Decides whether a cycle goes on after its warm-up step.

        That step had `calls` of all modules, and `repeats` of one model for each backward pass.
        """
        if pass_.name not in (GENERATE, ROLLOUT) and (calls < _MANY_CALLS or repeats < _MANY_REPEATS):
            return True
        history = self._streams[pass_.gap.stream]
        history.expected_cycle_ns = _NS_PER_CALL * calls * (len(history.actions) - 1)
        if not self._is_affordable(history, schedule.budget):
            history.actions = {}
        return bool(history.actions)

    def observe_gpu(self, stream: int, headroom: Headroom, waited_for_workers_s: float) -> None:
        """Takes note of a step that the GPU has finished."""
        self._streams[stream].on_gpu.append((headroom, waited_for_workers_s))

    def observe(self, row: Row) -> None:
        """Takes note of a row that has ended."""
        history, length = self._streams[row.stream], sum(row.phases)
        if history.steps:  # up to the end of the first step, ranks still differ by when they started
            self._run_ns += length
        if row.flags & BETWEEN_STEPS:
            self._latest_cycle_ns += row.phases[PROFILER]
            return
        history.steps += 1
        is_in_cycle = bool(row.flags & TRACED or history.cooldown_steps)
        if is_in_cycle:
            history.has_trace = True
            history.cooldown_steps = _STEPS_AFTER_CYCLE if row.flags & TRACED else history.cooldown_steps - 1
        length -= row.phases[_CHECKPOINT]
        if row.flags & COMPILED:
            history.compiled_at = history.steps
        elif is_in_cycle:
            self._latest_cycle_ns += length - median(history.recent or [length])
        else:
            history.recent.append(length)

    def _is_affordable(self, history: _History, budget: float) -> bool:
        """Answers for the time that a cycle itself takes. The next will cost what the last did."""
        if not history.has_trace:
            return _has_started_up(history)
        latest = max(0.0, self._latest_cycle_ns)
        all_ns = self._earlier_cycles_ns + latest + max(latest, history.expected_cycle_ns)
        return all_ns <= _CYCLES_SHARE * budget * self._run_ns

    def _has_time_to_spare(self, history: _History, stream: str, budget: float) -> bool:
        """Tells whether what CUPTI would add to all later steps is within the budget."""
        latest = list(history.on_gpu)[len(history.on_gpu) // 2 :]  # the earlier half may be start-up
        if not (steps_s := sum(headroom.step_s for headroom, _ in latest)):
            return False
        cost_s = sum(headroom.lasting_cost_s for headroom, _ in latest)
        if len(history.on_gpu) >= _STEPS_TO_JUDGE_LOADER:
            cost_s -= sum(waited_s for _, waited_s in latest)
        share = cost_s / steps_s
        may_wait = 2 * sum(headroom.may_hide_a_wait for headroom, _ in latest) > len(latest)
        if may_wait and (busy_percent := self._read_utilization()) is not None:
            share = min(share, SLOWDOWN_AFTER_TRACING * (1 - busy_percent / 100))
        if share <= max(budget, _LEAST_LASTING_SHARE):
            return True
        self._left_out(stream, share)
        return False


def _has_started_up(history: _History) -> bool:
    if history.steps >= _LONGEST_START_UP:
        return True
    last = list(history.recent)[-_CALM_STEPS:]
    earlier, later = sum(last[: _CALM_STEPS // 2]), sum(last[_CALM_STEPS // 2 :])
    is_speeding_up = earlier > _SPEED_UP * later + _NOISE_NS
    return history.steps - history.compiled_at >= _CALM_STEPS and not is_speeding_up
