"""A collector whose readings cost enough that their rate must follow their cost."""

import time

from .base import Collector

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0
# A run of a few seconds needs several readings, and one of a week must stay small.
_PAUSE_PER_ELAPSED = 0.05
# The share of a core that readings may take: a worker can have a hundred threads, and gigabytes of pages.
_BUDGET = 0.001
# Until the run is long enough for that budget, each pause may be this share of the time so far.
_SLOW_PAUSE_PER_ELAPSED = 0.3


class OccasionalCollector(Collector):
    """Calls `read` four times a second at first, and less often as the run goes on or if it is slow."""

    interval_s = _SHORTEST_PAUSE_S
    _started: float | None = None
    _due = 0.0

    def read(self) -> None:
        raise NotImplementedError

    def tick(self) -> None:
        now, cpu_s = time.monotonic(), time.thread_time()
        if now < self._due:
            return
        self.read()
        self._started = self._started or now
        elapsed_s, cost_s = now - self._started, time.thread_time() - cpu_s
        pause_s = max(
            _SHORTEST_PAUSE_S / 2,
            min(_LONGEST_PAUSE_S, _PAUSE_PER_ELAPSED * elapsed_s),
            min(cost_s / _BUDGET, _SLOW_PAUSE_PER_ELAPSED * elapsed_s),
        )
        # The thread sleeps for all of it, since each waking takes the GIL from the loop.
        self._due, self.interval_s = now + pause_s, max(_SHORTEST_PAUSE_S, pause_s)
