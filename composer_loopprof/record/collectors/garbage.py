"""The pauses of Python's garbage collector."""

import gc
from collections import deque
from collections.abc import Callable
from functools import partial

from .. import clock
from ..labels import GARBAGE_COLLECTION
from ..recording import Recording
from ..timeline import Row, Span
from .base import Collector

# Shorter collections are too many to keep, and no one's problem.
_LEAST_NS = 500_000
_MOST_IN_A_STEP = 10_000


class GarbageCollections(Collector):
    name = "garbage collection timer"

    def start(self, recording: Recording) -> None:
        self._pauses: deque[tuple[int, int]] = deque(maxlen=_MOST_IN_A_STEP)
        self._callback = _stopwatch(self._pauses)
        gc.callbacks.append(self._callback)
        recording.watch_rows(self._row_ends)

    def stop(self, succeeded: bool) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def _row_ends(self, row: Row, position: int) -> None:
        # An evaluation may lie inside a training step, whose pauses stay here until its own row ends.
        while self._pauses and self._pauses[-1][0] >= row.start:
            start, end = self._pauses.pop()
            if end - start > _LEAST_NS:
                span = Span(GARBAGE_COLLECTION, start, own=end - start, end=end)
                row.add(span)
                self.context.tracer.add_overlap(span)


def _stopwatch(pauses: deque[tuple[int, int]]) -> Callable[[str, dict[str, int]], object]:
    """Builds a `gc.callbacks` entry that appends each collection's start and end, and runs no Python code.

    A signal that arrives during a collection is handled in the next Python code. If that were a callback,
    CPython would discard what the handler raises, and Ctrl-C would be lost. So this is made of built-ins:
    the call `(stage, details)` reads the attribute `stage`, and that advances one of two iterators.
    """
    # In plain Python:
    #
    #     def callback(stage, details):
    #         if stage == "start":
    #             latest_start.append(clock.now())
    #         else:
    #             pauses.append((latest_start.pop(), clock.now()))
    latest_start = deque([0], maxlen=1)
    readings = iter(clock.now, None)
    starts = map(latest_start.append, readings)
    ends = map(pauses.append, zip(iter(latest_start.pop, None), readings, strict=False))

    class Stages:
        start = property(partial(next, starts))
        stop = property(partial(next, ends))

    return partial(getattr, Stages())
