"""All that one Profiler records: its attempts, and the start and end of each call."""

import math
import os
import threading
import time
import weakref
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import torch

from ..background import BackgroundThread
from ..faults import Faults
from ..settings import Settings
from ..store.attempt import Attempt
from ..tracing import torch_session
from ..tracing.listeners import Listeners
from . import call_end, clock
from .attempt_parts import AttemptParts
from .call_end import Announce, CallEnd
from .collectors import Collector
from .errors import describe
from .job_info import JobInfo
from .labels import SpanLabels
from .process_life import note_call_began
from .recording import Recording
from .timeline import Timeline

# Plain references without a callback, since Python discards an exception that a signal raises in one.
_recorders: "list[weakref.ref[Recorder]]" = []


class Recorder:
    """Records the calls of one Profiler. `announce` prints the closing table, off the training thread."""

    def __init__(self, settings: Settings, announce: Announce) -> None:
        self.settings = settings
        self.faults = Faults()
        self.labels = SpanLabels(self.faults)
        self.listeners = Listeners(self.faults, self.timestamp)
        self.timeline = Timeline()
        self.job_info: JobInfo | None = None
        self.attempt: Attempt | None = None
        self.recording: Recording | None = None
        # What ends the process or its task after the loop has finished, for a call that is still open then.
        self.later_error: BaseException | None = None
        self._announce = announce
        self._made = time.monotonic()
        self._parts: AttemptParts | None = None
        self._inherited: object = None
        _recorders[:] = [*(known for known in _recorders if known() is not None), weakref.ref(self)]

    def record(self, stack: ExitStack, job_info: JobInfo, only_evaluates: bool = False) -> Recording | None:
        """Records a call of the user's until the stack closes. Returns None if it cannot be recorded."""
        if self.recording is not None:  # an evaluation from inside training, or another thread's loop
            return self.recording if self.timeline.thread == threading.get_ident() else None
        with self.faults.guard("starting the profiler"):
            began = clock.now()
            if job_info is not self.job_info or self._parts is None:
                self._parts = self._start_attempt(job_info)
            self._begin_recording(self._parts, only_evaluates, stack)
            self._parts.writer.add_overhead(began)
        return self.recording

    def count(self, quantity: str, amount: Any) -> None:
        """Takes the user's count of a step's samples or tokens."""
        if (recording := self.recording) is None or self.timeline.thread != threading.get_ident():
            return
        if isinstance(amount, torch.Tensor) and amount.is_cpu and amount.numel() == 1:
            amount = amount.item()
        if isinstance(amount, Real) and 0 <= float(amount) < math.inf:
            recording.count(quantity, float(amount))
        else:
            given = amount if isinstance(amount, Real) else f"a {type(amount).__name__}"
            self.faults.warn(
                "count",
                f"profiler.count needs {quantity} as a number of at least 0 on the CPU, not {given}.",
            )

    def flush(self) -> bool:
        """Writes the record up to now, and tells whether its storage answers."""
        return self._parts is None or self._parts.writer.flush(call_end.STORAGE_TIMEOUT_S)

    def collector(self, kind: type[Collector]) -> Any:
        assert self._parts
        return next(collector for collector in self._parts.collectors if isinstance(collector, kind))

    def discard(self) -> None:
        """Removes the files of an attempt that has ended, and turned out not to be the job."""
        if self.attempt:
            BackgroundThread("remove", self.faults).run(self.attempt.remove, call_end.STORAGE_TIMEOUT_S)

    def timestamp(self) -> Any:
        """Gives the trainer's own timestamp, for file names and trace handlers."""
        if self.job_info and self.job_info.timestamp:
            return self.job_info.timestamp()
        return getattr(self.recording and self.recording.current.state, "timestamp", None)

    def _start_attempt(self, job_info: JobInfo) -> AttemptParts:
        if self.job_info is not None:
            self.faults.seen.clear()
        shared = self.faults, self.timeline, self.labels, self.listeners, self._made
        parts = AttemptParts(self.settings, job_info, *shared)
        self.job_info, self.attempt = job_info, parts.attempt
        return parts

    def _begin_recording(self, parts: AttemptParts, only_evaluates: bool, stack: ExitStack) -> None:
        self.listeners.use(self.settings.handlers)
        self.timeline.reset(threading.get_ident())
        recording = Recording(self.labels, parts.writer, parts.tracer, only_evaluates)
        pid = os.getpid()

        def end(_: object, error: BaseException | None, __: object) -> None:
            if os.getpid() == pid:  # a forked child may leave through the same block
                with self.faults.guard("stopping the profiler"):
                    close = partial(self._close_recording, parts, recording, error)
                    CallEnd(parts, recording, self._announce).run(error, close)

        stack.push(end)
        recording.end_call = partial(end, None, None, None)
        self.recording = recording
        note_call_began()
        parts.start(recording)

    def _close_recording(
        self, parts: AttemptParts, recording: Recording, error: BaseException | None
    ) -> dict[str, Any] | None:
        """Ends the open passes, and describes the error that ended the call or came after it."""
        later, self.later_error = self.later_error, None
        recording.step_watchers.clear()
        recording.end_call = lambda: None  # it refers to the recording
        try:
            with self.faults.guard("stopping the profiler"):
                recording.close(is_complete=error is None)
                if error is not None:
                    place = recording.place_of_error()
                    batch = parts.job_info.microbatch(place.get("stream")) or recording.batch or None
                    return describe(error, parts.job_info.model()) | place | {"batch": batch}
                return None if later is None else describe(later)
            return None
        finally:
            self.recording = None
            self.timeline.reset(thread=None)

    def _after_fork(self) -> None:
        """Goes inert in a forked child, such as a loader's worker."""
        self.labels.after_fork()
        if self.recording is not None and self._parts:
            if self._parts.tracer.cycle:
                torch_session.silence_in_forked_child()
            for collector in self._parts.collectors:
                collector.after_fork()
        # Freeing the parent's session or CUDA events here could crash.
        self._inherited = (self._inherited, self.recording, self._parts)
        self.recording = self.job_info = self._parts = None
        self.listeners.active = []
        self.timeline.reset(thread=None)


def _after_fork() -> None:
    for reference in _recorders:
        if recorder := reference():
            recorder._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
