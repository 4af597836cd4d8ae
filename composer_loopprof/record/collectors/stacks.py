"""Samples of the Python stacks of the loop and of its loader's workers."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import msgpack

from ...background import BackgroundThread
from ...store.schema import ACTIVITY_UNKNOWN, COMPUTING, INEXACT_SAMPLES, NO_GIL, WAITING, Frame, Stack
from .. import clock
from ..labels import PROFILER, STEP
from ..recording import Recording
from ..sampling.deferred import deferred
from ..sampling.frames import CodeId, StackReader
from ..sampling.sources import SourceFiles
from ..sampling.switching import SwitchPolicy
from ..sampling.thread import Sample, SamplingThread, can_sample
from ..sampling.workers import WorkerSample, workers
from ..timeline import Row
from .base import Collector, CollectorContext

# Past the first number of different stacks, a new one keeps only the user's line and what that calls.
# Past the second, it is left out.
MOST_WHOLE_STACKS, MOST_STACKS = 3_000, 6_000
_MOST_UNWRITTEN = 10_000
_NOTABLY_INEXACT = 20
_SOURCE_TIMEOUT_S = 1.0
_ACTIVITIES = {False: COMPUTING, True: WAITING, None: ACTIVITY_UNKNOWN}
_row_and_label = attrgetter("row.id", "top.label.id")


class StackSampler(Collector):
    """A sample waits until its row has ended. The record's writer then turns it into an entry."""

    name = "stack sampler"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._began = self._call_began = time.monotonic()
        self._thread: SamplingThread | None = None
        self._switch_policy = SwitchPolicy()
        self._in_open_rows: deque[Sample] = deque(maxlen=_MOST_UNWRITTEN)
        self._unwritten: deque[tuple[int, Sample]] = deque(maxlen=_MOST_UNWRITTEN)
        self._of_workers: deque[tuple[float, WorkerSample]] = deque(maxlen=_MOST_UNWRITTEN)
        self._inexact = 0
        self._reader = StackReader()
        self._stacks: dict[Stack, int] = {}
        self._lines: set[tuple[str, int]] = set()
        self._unread: deque[tuple[Frame, CodeId]] = deque()
        self._files, self._has_read_early = SourceFiles(), False
        # The code's storage may hang while the run folder's does not.
        self._source_thread = BackgroundThread("source reader", context.faults)
        context.writer.before_write.append(self._write_guarded)

    def start(self, recording: Recording) -> None:
        if not self.context.settings.sample_stacks:
            return
        if not can_sample():
            self.context.writer.add_event(NO_GIL)
            return
        self._in_open_rows.clear()
        self._call_began = time.monotonic()
        recording.watch_rows(self._row_ends)
        self._thread = SamplingThread(
            self._began, self._failed, at_the_moment=self._place, policy=self._switch_policy
        )
        self._thread.start()
        workers.start(self, self._began)
        if not self._has_read_early:
            self._has_read_early = True
            self._source_thread.submit(self._read_early)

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
        """Notes the row's id, the label and the open markers, before the row can end."""
        # In plain Python:
        #
        #     sample.place += [(timeline.row.id, timeline.top.label.id), *timeline.open_markers]
        #     self._in_open_rows.append(sample)
        timeline = self.context.timeline
        place = chain(map(_row_and_label, [timeline]), timeline.open_markers)
        return chain(deferred(sample.place.extend, place), deferred(self._in_open_rows.append, sample))

    def _row_ends(self, row: Row, position: int) -> None:
        # Saving a trace can take seconds, which would use up the high rate of a short run.
        if row.phases[PROFILER] and self._thread:
            self._thread.began = self._began = self._began + row.phases[PROFILER] / 1e9
        # An evaluation may lie inside a training step, whose samples stay here until its own row ends.
        while self._in_open_rows and self._in_open_rows[-1].place[0][0] == row.id:
            self._unwritten.append((position, self._in_open_rows.pop()))

    def _receive(self) -> None:
        shift = (clock.now() - self.context.writer.origin) / 1e9 - time.monotonic()
        for sample in workers.samples(self):
            if sample.time > self._call_began:
                self._of_workers.append((sample.time + shift, sample))

    def _write_guarded(self) -> None:
        with self.context.faults.guard(f"the {self.name}"):  # the timings are written all the same
            self._write()

    def _write(self) -> None:
        writer = self.context.writer
        self._receive()
        while self._unwritten and (self._unwritten[0][1].seconds or not self._thread):
            position, sample = self._unwritten.popleft()
            self._inexact += not sample.is_exact
            whole = self._reader.stack(sample.frames) if position >= 0 else ()
            if (stack := self._number(whole, self._reader.users_code(whole))) is not None:
                (_, label), *markers = sample.place
                marker = max(markers, key=attrgetter("start")).label if markers else STEP
                activity = _ACTIVITIES[sample.is_waiting]
                writer.add("stack_samples", (position, label, marker.id, stack, activity, sample.seconds))
        if self._inexact >= _NOTABLY_INEXACT:
            writer.add_event(INEXACT_SAMPLES, count=self._inexact)
            self._inexact = 0
        while self._of_workers:
            when, sent = self._of_workers.popleft()
            if (stack := self._number(sent.stack, sent.users_code)) is not None:
                writer.add("worker_samples", (when, stack, _ACTIVITIES[sent.is_waiting], sent.seconds))
        if self._unread:
            self._source_thread.run(self._read_sources, _SOURCE_TIMEOUT_S)

    def _number(self, stack: Stack, users_code: list[tuple[Frame, CodeId]]) -> int | None:
        """Gives a stack's number in the record, and notes the user's lines in it that are new."""
        if (number := self._stacks.get(stack)) is not None or not stack:
            return number
        if len(self._stacks) >= MOST_WHOLE_STACKS:
            own = max((at for at, frame in enumerate(stack) if not frame.package), default=len(stack) - 1)
            stack = (*stack[own : own + 2], *stack[own + 2 :][-1:])
        if stack not in self._stacks and len(self._stacks) < MOST_STACKS:
            self._stacks[stack] = self.context.writer.intern("stack", msgpack.encode(stack))
            for frame, code in users_code:
                if frame in stack and (frame.file, frame.line) not in self._lines:
                    self._lines.add((frame.file, frame.line))
                    self._unread.append((frame, code))
        return self._stacks.get(stack)

    def _read_early(self) -> None:
        for _ in self._files.read_loaded():
            self._read_sources()  # the sampled lines do not wait for a large project

    def _read_sources(self) -> None:
        while self._unread:
            if source := self._files.source(*self._unread.popleft()):
                self.context.writer.add_source(source)
