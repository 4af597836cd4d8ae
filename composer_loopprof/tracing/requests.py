"""Cycles that no schedule asked for: on request, and when steps stay slow."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median

from ..record import clock
from ..settings import SlowdownSettings
from ..text import counted, duration

USUAL_STEPS = 100
LEAST_USUAL_STEPS = 20


@dataclass(eq=False)
class TraceRequest:
    reason: str
    steps_left: int
    stream: str | None  # None: whichever is running
    # It waits for this stream and step, though not beyond the deadline.
    start: tuple[str, int] | None = None
    deadline: int = 0
    has_begun: bool = False
    is_done: bool = False

    def takes(self, stream: str, step: int) -> bool:
        if self.start and not self.has_begun and clock.now() < self.deadline:
            return stream != self.start[0] or step >= self.start[1]
        return self.stream in (None, stream)

    def withdraw(self) -> None:
        self.is_done = self.is_done or not self.has_begun


@dataclass
class _History:
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=USUAL_STEPS))
    usual: float = float("inf")
    slow: list[int] = field(default_factory=list)


class SlowdownWatch:
    """Asks for a trace when steps stay slower than the median of the recent ones."""

    def __init__(self, settings: SlowdownSettings) -> None:
        self._settings = settings
        self._histories: dict[str, _History] = defaultdict(_History)
        self._captures = 0
        self._quiet_until = 0.0

    def observe(self, stream: str, nanoseconds: int) -> TraceRequest | None:
        settings, history = self._settings, self._histories[stream]
        history.recent.append(nanoseconds)
        if nanoseconds > settings.factor * history.usual:
            history.slow.append(nanoseconds)
            if len(history.slow) < settings.steps:
                return None
        slow, usual, history.slow = history.slow, history.usual, []
        if len(history.recent) >= LEAST_USUAL_STEPS:
            history.usual = median(history.recent)
        if len(slow) < settings.steps or self._captures >= settings.max_captures:
            return None
        if clock.now() < self._quiet_until:
            return None
        self._captures += 1
        self._quiet_until = clock.now() + settings.cooldown_s * 1e9
        reason = f"{counted(len(slow), 'step')} took {median(slow) / usual:.1f} times the usual"
        return TraceRequest(f"slowdown: {reason} {duration(usual / 1e9)}", settings.steps, stream)
