"""Which of the cycles that `auto_schedule` offers are taken.

Ranks decide alone, and come to the same answer because they read the same evidence. They wait for each other
in every step, so a run of steps takes equally long on all of them, whichever rank was the slow one.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median

from ..record.labels import PHASE, PROFILER
from ..record.timeline import Row
from ..store.schema import BETWEEN_STEPS, COMPILED, TRACED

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


@dataclass
class _History:
    """One stream's steps, in nanoseconds."""

    steps: int = 0
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))
    compiled_at: int = 0
    has_trace: bool = False
    steps_in_wake: int = 0  # of the latest cycle, still to come


class Pacing:
    """Measures what each cycle adds to the steps around it, and holds the sum to a share of the run."""

    def __init__(self) -> None:
        self._streams: defaultdict[int, _History] = defaultdict(_History)
        self._run_ns = 0
        self._earlier_cycles_ns = self._latest_cycle_ns = 0.0

    def observe(self, row: Row) -> None:
        """Takes note of a row that has ended."""
        history, length = self._streams[row.stream], sum(row.phases)
        if history.steps:  # up to the end of the first step, ranks still differ by when they started
            self._run_ns += length
        if row.flags & BETWEEN_STEPS:
            self._latest_cycle_ns += row.phases[PROFILER]
            return
        history.steps += 1
        is_in_cycle = bool(row.flags & TRACED or history.steps_in_wake)
        if is_in_cycle:
            history.has_trace = True
            history.steps_in_wake = _STEPS_AFTER_CYCLE if row.flags & TRACED else history.steps_in_wake - 1
        length -= row.phases[_CHECKPOINT]
        if row.flags & COMPILED:
            history.compiled_at = history.steps
        elif is_in_cycle:
            self._latest_cycle_ns += length - median(history.recent or [length])
        else:
            history.recent.append(length)

    def allows_cycle(self, stream: int, budget: float) -> bool:
        """Answers for a cycle that would begin with the stream's next step."""
        history, latest = self._streams[stream], max(0.0, self._latest_cycle_ns)
        spent = self._earlier_cycles_ns + latest
        if history.has_trace:
            # The next will cost what the last did.
            is_allowed = spent + latest <= _CYCLES_SHARE * budget * self._run_ns
        else:
            is_allowed = _has_started_up(history)
        if is_allowed:
            self._earlier_cycles_ns, self._latest_cycle_ns = spent, 0.0
        return is_allowed


def _has_started_up(history: _History) -> bool:
    if history.steps >= _LONGEST_START_UP:
        return True
    last = list(history.recent)[-_CALM_STEPS:]
    earlier, later = sum(last[: _CALM_STEPS // 2]), sum(last[_CALM_STEPS // 2 :])
    is_speeding_up = earlier > _SPEED_UP * later + _NOISE_NS
    return history.steps - history.compiled_at >= _CALM_STEPS and not is_speeding_up
