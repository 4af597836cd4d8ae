"""All that one Profiler records: its attempts, and the start and end of each call."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ..background import BackgroundThread
from ..faults import Faults
from ..settings import Settings
from ..store.attempt import Attempt
from ..store.names import fill
from ..store.runs import node_name, pid_space
from ..store.schema import Header
from ..text import ranges, storable
from ..tracing import saver as saving
from ..tracing.saver import Saver
from . import clock, torch_session
from .accounts import PHASE, Accounts
from .call import Call
from .collectors import COLLECTORS, Collector, Context
from .demands import SlowdownWatch
from .environment import launch_id, machine, placement, supervisor_starts
from .exporter import Exporter
from .job import Job
from .journal import Journal
from .listeners import Listeners
from .timeline import Timeline
from .tracer import Tracer, why_never_active

# Storage that takes longer than this for a small write is taken to hang.
STORAGE_PATIENCE_S = 30
# A job that failed or was told to stop waits less for its files. Schedulers often kill it after 30 s.
PATIENCE_AFTER_ERROR_S = 20

# Plain references without a callback, since Python discards an exception that a signal raises in one.
_recorders: "list[weakref.ref[Recorder]]" = []


@dataclass(frozen=True)
class Ending:
    """A call that has succeeded on rank 0, for its closing table."""

    call: Call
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
        self.accounts = Accounts(self.faults)
        self.listeners = Listeners(self.faults, self.timestamp)
        self.timeline = Timeline()
        self.job: Job | None = None
        self.attempt: Attempt | None = None
        self.call: Call | None = None
        self._announce = announce
        self._writers: _Writers | None = None
        self._inherited: object = None
        _recorders[:] = [*(known for known in _recorders if known() is not None), weakref.ref(self)]

    @contextmanager
    def recording(self, job: Job, traces_every_stream: bool = False) -> Iterator[Call | None]:
        """Brackets a call of the user's. Yields None if it cannot be recorded."""
        if self.call is not None:  # an evaluation from inside training, or another thread's loop
            yield self.call if self.timeline.thread == threading.get_ident() else None
            return
        with ExitStack() as stack:
            with self.faults.guard("starting the profiler"):
                if job is not self.job or self._writers is None:
                    self._writers = self._start_attempt(job)
                self._open_call(self._writers, traces_every_stream, stack)
            yield self.call

    @property
    def first_batch(self) -> int:
        """Where the current pass was resumed."""
        return self.call.current.first_batch if self.call else 0

    def flush(self) -> bool:
        """Writes the record up to now, and tells whether its storage answers."""
        return self._writers is None or self._writers.journal.flush(STORAGE_PATIENCE_S)

    def timestamp(self) -> Any:
        """Gives the host's own timestamp, for file names and trace handlers."""
        if self.job and self.job.timestamp:
            return self.job.timestamp()
        return getattr(self.call and self.call.current.state, "timestamp", None)

    def _start_attempt(self, job: Job) -> "_Writers":
        if self.job is not None:
            self.faults.seen.clear()
        settings, faults, place = self.settings, self.faults, placement()
        fields = {**place, "run_name": job.run_name}
        attempt = Attempt(fill(settings.folder, fields), _header(job, place), faults)
        rank = place["rank"]
        if settings.ranks and min(settings.ranks) >= place["world_size"] and rank == 0:
            faults.warn("ranks", f"no rank traces: this job has none of the ranks {ranges(settings.ranks)}.")
        journal, saver = Journal(attempt, self.accounts, faults), Saver(attempt, job.upload, faults)
        exporter = Exporter(settings, saver, fields, self.listeners, faults)
        tracer = Tracer(settings, self.timeline, exporter, saver, faults, rank, self.timestamp)
        context = Context(
            settings=settings,
            job=job,
            faults=faults,
            timeline=self.timeline,
            accounts=self.accounts,
            attempt=attempt,
            journal=journal,
            tracer=tracer,
            listeners=self.listeners,
        )
        collectors = [kind(context) for kind in COLLECTORS]
        threads = {
            c: BackgroundThread(c.name, faults, c.tick, c.interval_s) for c in collectors if c.interval_s
        }
        slowdown = SlowdownWatch(settings.slowdown) if settings.slowdown and tracer.rank_traces else None
        self.job, self.attempt = job, attempt
        trace_folder = exporter.folder_of(settings.outputs[0])
        return _Writers(job, attempt, journal, saver, tracer, slowdown, trace_folder, collectors, threads)

    def _open_call(self, writers: "_Writers", traces_every_stream: bool, stack: ExitStack) -> None:
        self.listeners.use(self.settings.handlers)
        self.timeline.reset(threading.get_ident())
        writers.tracer.start(writers.job.cuda_device())
        streams = self.settings.trace_streams if writers.tracer.rank_traces else frozenset()
        call = Call(
            self.timeline,
            self.accounts,
            writers.journal,
            writers.tracer,
            streams,
            traces_every_stream,
            writers.slowdown,
        )
        call.row_watchers.append(writers.tracer.row_ends)
        pid = os.getpid()

        def close(error_type: object, *_: object) -> None:
            if os.getpid() == pid:  # a forked child may leave through the same block
                with self.faults.guard("stopping the profiler"):
                    self._close_call(writers, call, succeeded=error_type is None)

        stack.push(close)
        self.call = call
        writers.journal.start()
        writers.saver.start()
        for collector in writers.collectors:
            with self.faults.guard(f"the {collector.name}"):
                collector.start(call)
        for collector, thread in writers.threads.items():
            thread.start()
            thread.submit(collector.tick)

    def _close_call(self, writers: "_Writers", call: Call, succeeded: bool) -> None:
        """Ends a call. A signal's exception cuts the waiting short, and nothing of ours stays hooked."""
        patience = _Patience(saving.PATIENCE_S if succeeded else PATIENCE_AFTER_ERROR_S)
        try:
            try:
                with self.faults.guard("stopping the profiler"):
                    call.close(succeeded)
            finally:
                self.call = None
                self.timeline.reset(thread=None)
            if succeeded:
                self._warn_if_never_active(writers, call)
            if writers.journal.flush(patience.for_storage()):
                writers.saver.wait(patience.left)
            else:
                patience.use_up()
        except BaseException:
            succeeded, patience = False, _Patience(1)
            writers.tracer.end_cycle(is_whole=False)
            raise
        finally:
            self._stop_writers(writers, call, succeeded, patience)

    def _stop_writers(self, writers: "_Writers", call: Call, succeeded: bool, patience: "_Patience") -> None:
        """Stops the collectors, writes the record's end, prints the closing table and ends the threads."""
        with ExitStack() as threads:
            threads.callback(writers.journal.stop)
            threads.callback(writers.saver.stop)
            for thread in writers.threads.values():
                threads.callback(thread.stop)
            for collector in reversed(writers.collectors):
                with self.faults.guard(f"the {collector.name}"):
                    collector.stop(succeeded)
            writers.journal.end_gap()
            writers.journal.add_event("finished" if succeeded else "failed")
            has_answered = writers.journal.flush(patience.for_storage())
            if has_answered:
                writers.saver.upload_last_files(patience.left())
                for collector, thread in writers.threads.items():
                    thread.run(collector.tick, patience.for_storage())
            if succeeded and call.steps.total() and writers.attempt.header.rank == 0:
                keep, saved = self.settings.outputs[0].keep, writers.saver.saved
                traces = saved if keep < 0 else min(saved, keep)
                rows = writers.journal.row_count
                ending = Ending(call, writers.attempt, rows, traces, writers.trace_folder, has_answered)
                if has_answered:
                    writers.journal.run(lambda: self._announce(ending), patience.for_storage())
                else:
                    self._announce(ending)

    def _warn_if_never_active(self, writers: "_Writers", call: Call) -> None:
        is_silent_by_choice = not writers.tracer.rank_traces or self.settings.trace_streams == frozenset()
        if call.steps.total() and not (is_silent_by_choice or writers.tracer.has_tried or writers.slowdown):
            reason = why_never_active(self.settings, set(call.steps), call.longest_traced_pass)
            self.faults.warn(
                "inactive", f"no trace was saved, because the schedule never became active: {reason}."
            )

    def _after_fork(self) -> None:
        """Goes inert in a forked child, such as a loader's worker."""
        self.accounts.after_fork()
        if self.call is not None and self._writers:
            if self._writers.tracer.cycle:
                torch_session.silence_in_forked_child()
            for collector in self._writers.collectors:
                collector.after_fork()
        # Freeing the parent's session or CUDA events here could crash.
        self._inherited = (self._inherited, self.call, self._writers)
        self.call = self.job = self._writers = None
        self.listeners.active = []
        self.timeline.reset(thread=None)


@dataclass(frozen=True)
class _Writers:
    """The parts that live for one attempt."""

    job: Job
    attempt: Attempt
    journal: Journal
    saver: Saver
    tracer: Tracer
    slowdown: SlowdownWatch | None
    trace_folder: str
    collectors: list[Collector]
    threads: dict[Collector, BackgroundThread]


class _Patience:
    """The time that the end of a call may still wait, for all its files together."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def for_storage(self) -> float:
        """Gives the limit for one small write. Even after a long wait for traces, that gets a moment."""
        return min(STORAGE_PATIENCE_S, max(1.0, self.left()))

    def use_up(self) -> None:
        self._deadline = time.monotonic()


def _header(job: Job, place: dict[str, int]) -> Header:
    return Header(
        run_name=storable(job.run_name),
        host=job.host,
        rank=place["rank"],
        world_size=place["world_size"],
        node=node_name(),
        pid=os.getpid(),
        pid_space=pid_space(),
        launch=launch_id(),
        starts=supervisor_starts(),
        resumed=bool(job.resumed),  # a restored state may hold NumPy's numbers
        first_step=int(job.first_step),
        machine=machine(job.cuda_device()),
        span_cost_s=_span_cost(),
        started=time.time(),
        has_events=True,
        title=job.title and storable(job.title),
        collectives_in_other=job.collectives_in_other,
        evaluated_first=job.evaluated_first,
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
