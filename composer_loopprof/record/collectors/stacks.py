"""Samples of the Python stacks of the loop and of its loader's workers."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import msgpack

from ...background import BackgroundThread
from ...store.schema import ACTIVITY_UNKNOWN, COMPUTING, INEXACT_SAMPLES, WAITING, Frame, Source, Stack
from .. import clock
from ..labels import PROFILER, STEP
from ..recording import Recording
from ..sampling.frames import StackReader, source_of
from ..sampling.thread import Patience, Sample, SamplingThread, deferred
from ..sampling.workers import workers
from ..timeline import Row
from .base import Collector, Context

# Past the first number of different stacks, a new one keeps only the user's line and what that calls.
# Past the second, it is left out.
MOST_WHOLE_STACKS, MOST_STACKS = 3_000, 6_000
_MOST_UNWRITTEN = 10_000
_NOTABLY_INEXACT = 20
_SOURCE_PATIENCE_S = 1.0
_ACTIVITIES = {False: COMPUTING, True: WAITING, None: ACTIVITY_UNKNOWN}
_row_and_label = attrgetter("row.phases", "top.label.id")


class StackSampler(Collector):
    """A sample waits until its row has ended. The record's writer then turns it into an entry."""

    name = "stack sampler"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._began = self._call_began = time.monotonic()
        self._thread: SamplingThread | None = None
        self._patience = Patience()
        self._in_open_rows: deque[Sample] = deque(maxlen=_MOST_UNWRITTEN)
        self._unwritten: deque[tuple[int, Sample]] = deque(maxlen=_MOST_UNWRITTEN)
        self._of_workers: deque[tuple[float, Stack, int, float]] = deque(maxlen=_MOST_UNWRITTEN)
        self._inexact = 0
        self._reader = StackReader()
        self._stacks: dict[Stack, int] = {}
        self._lines: set[tuple[str, int]] = set()
        self._unread: deque[Frame] = deque()
        # The code's storage may hang while the run folder's does not.
        self._source_thread = BackgroundThread("source reader", context.faults)
        context.writer.before_write.append(self._write_guarded)

    def start(self, recording: Recording) -> None:
        if not self.context.settings.sample_stacks:
            return
        self._in_open_rows.clear()
        self._call_began = time.monotonic()
        recording.watch_rows(self._row_ends)
        self._thread = SamplingThread(
            self._began, self._failed, at_the_moment=self._place, patience=self._patience
        )
        self._thread.start()
        workers.start(self, self._began)

    def stop(self, succeeded: bool) -> None:
        thread, self._thread = self._thread, None
        try:
            self._receive()
        finally:
            workers.stop(self)
            if thread:
                thread.stop()

    def add_earlier(self, samples: Iterable[Sample]) -> None:
        """Puts samples from before the call into the open row."""
        for sample in samples:
            sample.place = [_row_and_label(self.context.timeline)]
            self._in_open_rows.append(sample)

    def _failed(self, error: Exception) -> None:
        self.context.faults.failed(f"the {self.name}", error)

    def _place(self, sample: Sample) -> Iterable[Any]:
        """Notes the row, by its phase totals, with the label and the open markers, before the row can end."""
        timeline = self.context.timeline
        place = chain(map(_row_and_label, [timeline]), timeline.open_markers)
        return chain(deferred(sample.place.extend, place), deferred(self._in_open_rows.append, sample))

    def _row_ends(self, row: Row, phase_totals: list[int], position: int) -> None:
        # Saving a trace can take seconds, which would use up the high rate of a short run.
        if row.phases[PROFILER] and self._thread:
            self._thread.began = self._began = self._began + row.phases[PROFILER] / 1e9
        # Earlier ones are left for the step around this row.
        while self._in_open_rows and self._in_open_rows[-1].place[0][0] is phase_totals:
            self._unwritten.append((position, self._in_open_rows.pop()))

    def _receive(self) -> None:
        shift = (clock.now() - self.context.writer.origin) / 1e9 - time.monotonic()
        for sample in workers.samples(self):
            if sample.time > self._call_began:
                activity = _ACTIVITIES[sample.is_waiting]
                self._of_workers.append((sample.time + shift, sample.stack, activity, sample.seconds))

    def _write_guarded(self) -> None:
        with self.context.faults.guard(f"the {self.name}"):  # the timings are written all the same
            self._write()

    def _write(self) -> None:
        writer = self.context.writer
        self._receive()
        while self._unwritten and (self._unwritten[0][1].seconds or not self._thread):
            position, sample = self._unwritten.popleft()
            self._inexact += not sample.is_exact
            if position >= 0 and (stack := self._number(self._reader.stack(sample.frames))) is not None:
                (_, label), *markers = sample.place
                marker = max(markers, key=attrgetter("start")).label if markers else STEP
                activity = _ACTIVITIES[sample.is_waiting]
                writer.add("stack_samples", (position, label, marker.id, stack, activity, sample.seconds))
        if self._inexact >= _NOTABLY_INEXACT:
            writer.add_event(INEXACT_SAMPLES, count=self._inexact)
            self._inexact = 0
        while self._of_workers:
            when, whole, activity, seconds = self._of_workers.popleft()
            if (stack := self._number(whole)) is not None:
                writer.add("worker_samples", (when, stack, activity, seconds))
        if self._unread:
            self._source_thread.run(self._read_sources, _SOURCE_PATIENCE_S)

    def _number(self, stack: Stack) -> int | None:
        """Gives a stack's number in the record, and notes the user's lines in it that are new."""
        if (number := self._stacks.get(stack)) is not None or not stack:
            return number
        if len(self._stacks) >= MOST_WHOLE_STACKS:
            own = max((at for at, frame in enumerate(stack) if not frame.package), default=len(stack) - 1)
            stack = (*stack[own : own + 2], *stack[own + 2 :][-1:])
        if stack not in self._stacks and len(self._stacks) < MOST_STACKS:
            self._stacks[stack] = self.context.writer.intern("stack", msgpack.encode(stack))
            for frame in stack:
                if frame.line and not frame.package and (frame.file, frame.line) not in self._lines:
                    self._lines.add((frame.file, frame.line))
                    self._unread.append(frame)
        return self._stacks.get(stack)

    def _read_sources(self) -> None:
        while self._unread:
            frame = self._unread.popleft()
            self.context.writer.add_source(Source(frame.file, frame.line, source_of(frame)))
