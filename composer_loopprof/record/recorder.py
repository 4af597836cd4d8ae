"""All that one Profiler records: its attempts, and the start and end of each call."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from ..background import BackgroundThread
from ..faults import Faults
from ..settings import Settings
from ..store.attempt import Attempt
from ..store.names import fill
from ..store.runs import node_name, pid_space
from ..store.schema import Header
from ..text import ranges, storable
from ..tracing import saver as saving
from ..tracing import torch_session
from ..tracing.exporter import Exporter
from ..tracing.listeners import Listeners
from ..tracing.requests import SlowdownWatch
from ..tracing.saver import Saver
from ..tracing.tracer import Tracer, why_never_active
from . import clock
from .collectors import COLLECTORS, Collector, Context
from .devices import device_facts, untimed_warning
from .environment import launch_id, machine, placement, supervisor_starts
from .host_info import HostInfo
from .labels import PHASE, SpanLabels
from .process_life import note_call_began, note_call_ended, start_up
from .recording import Recording
from .timeline import Timeline
from .writer import RecordWriter

# Storage that takes longer than this for a small write is taken to hang.
STORAGE_PATIENCE_S = 30
# A job that failed or was told to stop waits less for its files. Schedulers often kill it after 30 s.
PATIENCE_AFTER_ERROR_S = 20

# Plain references without a callback, since Python discards an exception that a signal raises in one.
_recorders: "list[weakref.ref[Recorder]]" = []


@dataclass(frozen=True)
class Ending:
    """A call that has succeeded on rank 0, for its closing table."""

    recording: Recording
    attempt: Attempt
    rows: int  # in the record, those of earlier calls included
    traces: int
    trace_folder: str  # empty for the default
    may_read: bool  # false if the storage hangs


class Recorder:
    """Records the calls of one Profiler. `announce` prints the closing table, off the training thread."""

    def __init__(self, settings: Settings, announce: Callable[[Ending], None]) -> None:
        self.settings = settings
        self.faults = Faults()
        self.labels = SpanLabels(self.faults)
        self.listeners = Listeners(self.faults, self.timestamp)
        self.timeline = Timeline()
        self.host_info: HostInfo | None = None
        self.attempt: Attempt | None = None
        self.recording: Recording | None = None
        self._announce = announce
        self._made = time.monotonic()
        self._parts: _AttemptParts | None = None
        self._inherited: object = None
        _recorders[:] = [*(known for known in _recorders if known() is not None), weakref.ref(self)]

    @contextmanager
    def record(self, host_info: HostInfo, traces_every_stream: bool = False) -> Iterator[Recording | None]:
        """Brackets a call of the user's. Yields None if it cannot be recorded."""
        if self.recording is not None:  # an evaluation from inside training, or another thread's loop
            yield self.recording if self.timeline.thread == threading.get_ident() else None
            return
        with ExitStack() as stack:
            with self.faults.guard("starting the profiler"):
                began = clock.now()
                if host_info is not self.host_info or self._parts is None:
                    self._parts = self._start_attempt(host_info)
                self._begin_recording(self._parts, traces_every_stream, stack)
                self._parts.writer.add_overhead(began)
            yield self.recording

    @property
    def first_batch(self) -> int:
        """Where the current pass was resumed."""
        return self.recording.current.first_batch if self.recording else 0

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
        return self._parts is None or self._parts.writer.flush(STORAGE_PATIENCE_S)

    def collector(self, kind: type[Collector]) -> Any:
        assert self._parts
        return next(collector for collector in self._parts.collectors if isinstance(collector, kind))

    def discard(self) -> None:
        """Removes the files of an attempt that has ended, and turned out not to be the job."""
        if self.attempt:
            remover = threading.Thread(target=self.attempt.remove, name="loopprof-remove", daemon=True)
            remover.start()
            remover.join(STORAGE_PATIENCE_S)

    def timestamp(self) -> Any:
        """Gives the host's own timestamp, for file names and trace handlers."""
        if self.host_info and self.host_info.timestamp:
            return self.host_info.timestamp()
        return getattr(self.recording and self.recording.current.state, "timestamp", None)

    def _start_attempt(self, host_info: HostInfo) -> "_AttemptParts":
        if self.host_info is not None:
            self.faults.seen.clear()
        settings, faults, place = self.settings, self.faults, placement()
        fields = {**place, "run_name": host_info.run_name}
        attempt = Attempt(
            fill(settings.folder, fields), _header(host_info, place, settings, self._made), faults
        )
        rank = place["rank"]
        if settings.ranks and min(settings.ranks) >= place["world_size"] and rank == 0:
            faults.warn("ranks", f"no rank traces: this job has none of the ranks {ranges(settings.ranks)}.")
        writer, saver = RecordWriter(attempt, self.labels, faults), Saver(attempt, host_info.upload, faults)
        exporter = Exporter(settings, saver, fields, self.listeners, faults)
        tracer = Tracer(settings, self.timeline, exporter, saver, faults, rank, self.timestamp)
        context = Context(
            settings=settings,
            host_info=host_info,
            faults=faults,
            timeline=self.timeline,
            labels=self.labels,
            attempt=attempt,
            writer=writer,
            tracer=tracer,
            listeners=self.listeners,
        )
        collectors = [kind(context) for kind in COLLECTORS]
        threads = {
            c: BackgroundThread(c.name, faults, c.tick, c.interval_s) for c in collectors if c.interval_s
        }
        slowdown = SlowdownWatch(settings.slowdown) if settings.slowdown and tracer.rank_traces else None
        self.host_info, self.attempt = host_info, attempt
        trace_folder = exporter.folder_of(settings.outputs[0])
        return _AttemptParts(
            host_info, attempt, writer, saver, tracer, slowdown, trace_folder, collectors, threads
        )

    def _begin_recording(self, parts: "_AttemptParts", traces_every_stream: bool, stack: ExitStack) -> None:
        self.listeners.use(self.settings.handlers)
        self.timeline.reset(threading.get_ident())
        parts.tracer.start()
        parts.tracer.find_model = parts.host_info.model
        streams = self.settings.trace_streams if parts.tracer.rank_traces else frozenset()
        recording = Recording(
            self.timeline,
            self.labels,
            parts.writer,
            parts.tracer,
            streams,
            traces_every_stream,
            parts.slowdown,
        )
        recording.watch_rows(parts.tracer.row_ends)
        pid = os.getpid()

        def close(error_type: object, *_: object) -> None:
            if os.getpid() == pid:  # a forked child may leave through the same block
                with self.faults.guard("stopping the profiler"):
                    self._end_recording(parts, recording, succeeded=error_type is None)

        stack.push(close)
        self.recording = recording
        note_call_began()
        parts.writer.start()
        parts.saver.start()
        for collector in parts.collectors:
            with self.faults.guard(f"the {collector.name}"):
                collector.start(recording)
        recording.look_for_device = lambda: self._look_for_device(parts, recording)
        recording.look_for_device()
        for collector, thread in parts.threads.items():
            thread.start()
            thread.submit(collector.tick)

    def _look_for_device(self, parts: "_AttemptParts", recording: Recording) -> None:
        """Tells the tracer and the collectors of the job's GPU, if it is on one by now."""
        with self.faults.guard("looking for the GPU"):
            if (device := parts.host_info.accelerator()) is None:
                return
            recording.look_for_device = None
            parts.writer.update_machine(device_facts(device))
            if device.type != "cuda":
                self.faults.warn("device", untimed_warning(device))
                return
            parts.tracer.cuda_device = device.index
            for collector in parts.collectors:
                with self.faults.guard(f"the {collector.name}"):
                    collector.use_gpu(device.index)

    def _end_recording(self, parts: "_AttemptParts", recording: Recording, succeeded: bool) -> None:
        """Ends a call. A signal's exception cuts the waiting short, and nothing of ours stays hooked."""
        patience = _Patience(saving.PATIENCE_S if succeeded else PATIENCE_AFTER_ERROR_S)
        try:
            try:
                with self.faults.guard("stopping the profiler"):
                    recording.close(succeeded)
            finally:
                self.recording = None
                self.timeline.reset(thread=None)
            patience.began = clock.now()
            if succeeded:
                self._warn_if_never_active(parts, recording)
            if parts.writer.flush(patience.for_storage()):
                parts.saver.wait(patience.left)
            else:
                patience.use_up()
        except BaseException:
            succeeded, patience = False, _Patience(1)
            parts.tracer.end_cycle(is_whole=False)
            raise
        finally:
            self._stop_parts(parts, recording, succeeded, patience)

    def _stop_parts(
        self, parts: "_AttemptParts", recording: Recording, succeeded: bool, patience: "_Patience"
    ) -> None:
        """Stops the collectors, writes the record's end, prints the closing table and ends the threads."""
        with ExitStack() as threads:
            threads.callback(parts.writer.stop)
            threads.callback(parts.saver.stop)
            for thread in parts.threads.values():
                threads.callback(thread.stop)
            for collector in reversed(parts.collectors):
                with self.faults.guard(f"the {collector.name}"):
                    collector.stop(succeeded)
            parts.writer.end_gap()
            flushed = parts.writer.add_overhead(patience.began)
            parts.writer.add_event("finished" if succeeded else "failed")
            has_answered = parts.writer.flush(patience.for_storage())
            is_at_hand = has_answered and parts.attempt.is_in_place
            note_call_ended(parts.attempt.record if is_at_hand else None, parts.writer.origin)
            if has_answered:
                parts.saver.upload_last_files(patience.left())
                for collector, thread in parts.threads.items():
                    thread.run(collector.tick, patience.for_storage())
            if succeeded and recording.steps.total() and parts.attempt.header.rank == 0:
                keep, saved = self.settings.outputs[0].keep, parts.saver.saved
                traces = saved if keep < 0 else min(saved, keep)
                rows = parts.writer.row_count
                ending = Ending(recording, parts.attempt, rows, traces, parts.trace_folder, has_answered)
                if has_answered:
                    parts.writer.run(lambda: self._announce(ending), patience.for_storage())
                else:
                    self._announce(ending)
            if has_answered:
                parts.writer.add_overhead(flushed)
                parts.writer.flush(patience.for_storage())

    def _warn_if_never_active(self, parts: "_AttemptParts", recording: Recording) -> None:
        is_silent_by_choice = not parts.tracer.rank_traces or self.settings.trace_streams == frozenset()
        if recording.steps.total() and not (is_silent_by_choice or parts.tracer.has_tried or parts.slowdown):
            reason = why_never_active(self.settings, set(recording.steps), recording.longest_traced_pass)
            self.faults.warn(
                "inactive", f"no trace was saved, because the schedule never became active: {reason}."
            )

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
        self.recording = self.host_info = self._parts = None
        self.listeners.active = []
        self.timeline.reset(thread=None)


@dataclass(frozen=True)
class _AttemptParts:
    """The parts that live for one attempt."""

    host_info: HostInfo
    attempt: Attempt
    writer: RecordWriter
    saver: Saver
    tracer: Tracer
    slowdown: SlowdownWatch | None
    trace_folder: str
    collectors: list[Collector]
    threads: dict[Collector, BackgroundThread]


class _Patience:
    """The time that the end of a call may still wait, for all its files together."""

    def __init__(self, seconds: float) -> None:
        self.began = clock.now()
        self._deadline = time.monotonic() + seconds

    def left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def for_storage(self) -> float:
        """Gives the limit for one small write. Even after a long wait for traces, that gets a moment."""
        return min(STORAGE_PATIENCE_S, max(1.0, self.left()))

    def use_up(self) -> None:
        self._deadline = time.monotonic()


def _header(host_info: HostInfo, place: dict[str, int], settings: Settings, profiler_made: float) -> Header:
    return Header(
        run_name=storable(host_info.run_name),
        host=host_info.host,
        rank=place["rank"],
        world_size=place["world_size"],
        node=node_name(),
        pid=os.getpid(),
        pid_space=pid_space(),
        launch=launch_id(),
        starts=supervisor_starts(),
        resumed=bool(host_info.resumed),  # a restored state may hold NumPy's numbers
        first_step=int(host_info.first_step),
        machine=machine(host_info.accelerator()),
        span_cost_s=_span_cost(),
        peak_flops=settings.peak_flops,
        start_up=start_up(profiler_made),
        started=time.time(),
        has_events=True,
        title=host_info.title and storable(host_info.title),
        collectives_in_other=host_info.collectives_in_other,
        evaluated_first=host_info.evaluated_first,
    )


def _span_cost() -> float:
    """Measures what timing one span costs on this machine, for the report's estimate of our own cost."""
    timeline, rounds = Timeline(), []
    for _ in range(5):
        began = clock.now()
        for _ in range(40):
            timeline.leave(timeline.enter(PHASE["other"]))
        rounds.append((clock.now() - began) / 40e9)
    return min(rounds)


def _after_fork() -> None:
    for reference in _recorders:
        if recorder := reference():
            recorder._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
