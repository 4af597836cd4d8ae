"""All that one Profiler records, and the threads and files that last as long as a call."""

import gc
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..faults import Faults
from ..settings import Settings
from ..store.attempt import Attempt
from ..store.names import fill
from ..store.runs import node_name, pid_space
from ..store.schema import Header
from ..words import ranges, storable
from . import clock, torch_session
from .accounts import GARBAGE_COLLECTION, PHASE, Account, Accounts
from .call import Call
from .demands import SlowdownWatch
from .device import DeviceClock
from .environment import launch_id, machine, placement, supervisor_starts
from .exporter import Exporter
from .job import Job
from .journal import FLUSH_EVERY_S, Journal
from .listeners import Listeners
from .markers import Marker
from .pulse import Pulse
from .system import SystemSampler
from .ticker import Ticker
from .timeline import Span, Timeline
from .tracer import Tracer, why_never_active

# Shorter collections are too many to keep, and no one's problem.
_LEAST_COLLECTION_NS = 500_000

_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


class Recorder:
    def __init__(self, settings: Settings, announce: Callable[["Recorder", Call, int], None]) -> None:
        self.settings = settings
        self.faults = Faults()
        self.accounts = Accounts(self.faults)
        self.listeners = Listeners(self.faults)
        self.timeline = Timeline()
        self.markers: dict[str, Marker] = {}
        self.job: Job | None = None
        self.attempt: Attempt | None = None
        self.call: Call | None = None
        self.pass_counts: Counter[str] = Counter()
        # The host's own spans that are open, such as Composer's event/epoch.
        self.open_events: dict[int, Account] = {}
        self.journal: Journal
        self.exporter: Exporter
        self._announce = announce
        self._collection_began = 0
        _recorders.add(self)

    @contextmanager
    def recording(self, job: Job, traces_every_stream: bool = False) -> Iterator[Call | None]:
        """Brackets a call of the user's. Yields None if it cannot be recorded."""
        if self.call is not None:  # an evaluation from inside training, or another thread's loop
            yield self.call if self.timeline.thread == threading.get_ident() else None
            return
        with ExitStack() as stack:
            with self.faults.guard("starting the profiler"):
                self._open_call(job, traces_every_stream, stack)
            yield self.call

    def _open_call(self, job: Job, traces_every_stream: bool, stack: ExitStack) -> None:
        cuda_device = job.cuda_device()
        if job is not self.job:
            self._start_attempt(job, cuda_device)
        assert self.attempt
        settings, faults, rank = self.settings, self.faults, self.attempt.header.rank
        self.listeners.use(settings.handlers)
        sampler = SystemSampler(settings.system, cuda_device, faults)
        tracer = Tracer(
            settings,
            self.timeline,
            self.exporter,
            sampler,
            rank,
            cuda_device,
            self.timestamp,
            self.open_events,
            faults,
        )
        pid = os.getpid()

        def finally_(step: Callable[[bool], object]) -> None:
            def run(error_type: object, *_: object) -> None:
                if os.getpid() == pid:
                    with faults.guard("stopping the profiler"):
                        step(error_type is None)

            stack.push(run)

        def sample() -> None:
            counters = sampler.sample()
            self.journal.add_counters(counters)
            tracer.add_counters(counters)
            self._tell_listeners(counters)

        def flush() -> None:
            if not settings.system.memory:  # growth is looked for in every run
                self.journal.add_counters({"memory/process": {"rss_gb": sampler.resident_bytes() / 1e9}})
            self.journal.flush()
            self._pulse.tick(call)

        if self.attempt.remote:
            self.exporter.warm_up()
        self.timeline.reset(threading.get_ident())
        device = None
        if cuda_device is not None:
            with faults.guard("the device clock"):
                device = DeviceClock(cuda_device, self.timeline, self.journal.device_rows, faults)
        streams = settings.trace_streams if self._rank_traces else frozenset()
        call = self.call = Call(
            self.timeline,
            self.accounts,
            self.journal,
            tracer,
            device,
            streams,
            traces_every_stream,
            self._slowdown,
        )
        gc.callbacks.append(self._on_collection)
        # In reverse order. Each runs even if a second Ctrl-C interrupts the one before.
        finally_(lambda succeeded: self._pulse.beat(call, "finished" if succeeded else "failed"))
        finally_(lambda succeeded: self._complete_files(call, succeeded))
        tickers: list[Ticker] = []
        finally_(lambda _: self._stop(tickers))
        finally_(call.close)
        self._pulse.beat(call, "running")
        tickers.append(Ticker("sampler", settings.system.interval_s, sample, faults))
        tickers.append(Ticker("record writer", FLUSH_EVERY_S, flush, faults))

    def _start_attempt(self, job: Job, cuda_device: int | None) -> None:
        if self.job is not None:
            self.faults.seen.clear()
        place = placement()
        fields = {**place, "run_name": job.run_name}
        header = Header(
            run_name=storable(job.run_name),
            host=job.host,
            rank=place["rank"],
            world_size=place["world_size"],
            node=node_name(),
            pid=os.getpid(),
            pid_space=pid_space(),
            launch=launch_id(),
            starts=supervisor_starts(),
            resumed=job.resumed,
            first_step=job.first_step,
            machine=machine(cuda_device),
            span_cost_s=_span_cost(),
            started=time.time(),
        )
        attempt = Attempt(fill(self.settings.folder, fields), header, self.faults)
        self.journal = Journal(attempt, self.accounts, self.faults)
        self.exporter = Exporter(self.settings, attempt, fields, job.upload, self.listeners, self.faults)
        ranks, slowdown = self.settings.ranks, self.settings.slowdown
        if ranks and min(ranks) >= header.world_size and header.rank == 0:
            self.faults.warn("ranks", f"no rank traces: this job has none of the ranks {ranges(ranks)}.")
        self._rank_traces = ranks is None or header.rank in ranks
        self._slowdown = SlowdownWatch(slowdown) if slowdown and self._rank_traces else None
        self._pulse = Pulse(attempt, self.exporter, self.markers, self._rank_traces, self.faults)
        self.job, self.attempt = job, attempt
        self.pass_counts.clear()

    def _stop(self, tickers: list[Ticker]) -> None:
        self.call = None
        self.timeline.reset(thread=None)
        gc.callbacks.remove(self._on_collection)
        for ticker in tickers:
            ticker.stop()
        self.journal.flush()

    def _complete_files(self, call: Call, succeeded: bool) -> None:
        assert self.attempt
        saved = self.exporter.close()
        is_silent_by_choice = not self._rank_traces or self.settings.trace_streams == frozenset()
        is_explained = call.tracer.was_active or self._slowdown or "the schedule" in self.faults.seen
        if succeeded and call.steps.total() and not is_silent_by_choice and not is_explained:
            reason = why_never_active(self.settings, set(call.steps), call.longest_traced_pass)
            self.faults.warn(
                "inactive", f"no trace was saved, because the schedule never became active: {reason}."
            )
        self.journal.flush()
        with self.faults.guard("an upload"):
            self.attempt.upload_record()
        if succeeded and call.steps.total() and self.attempt.header.rank == 0:
            self._announce(self, call, saved)

    def timestamp(self) -> Any:
        if self.job and self.job.timestamp:
            return self.job.timestamp()
        return getattr(self.call and self.call.current.state, "timestamp", None)

    def _tell_listeners(self, counters: dict[str, dict[str, float]]) -> None:
        if self.listeners.active and self.call and self.call.tracer.cycle:
            for name, values in counters.items():
                self.listeners.call(
                    "process_counter_event",
                    name=name,
                    categories=[name.partition("/")[0]],
                    timestamp=self.timestamp(),
                    wall_clock_time_ns=time.time_ns(),
                    values=values,
                )

    def _on_collection(self, stage: str, details: object) -> None:
        now = self.timeline.clock()
        if stage == "start":
            self._collection_began = now
        elif (length := now - self._collection_began) > _LEAST_COLLECTION_NS and self._collection_began:
            self.timeline.row.add(Span(GARBAGE_COLLECTION, self._collection_began, own=length, end=now))
            cycle = self.call and self.call.tracer.cycle
            if cycle and cycle in self.timeline.watchers and cycle.pause is None:
                cycle.close(cycle.open(GARBAGE_COLLECTION, self._collection_began), now)

    def _go_inert(self) -> None:
        """In a forked child, such as a loader's worker."""
        self.accounts.after_fork()
        if self.call is not None:
            if self.call.tracer.cycle:
                torch_session.silence_in_forked_child()
            if self.exporter.saver and self.exporter.saver.helper:
                self.exporter.saver.helper.close_pipes()
            gc.callbacks.remove(self._on_collection)
            self._inherited = self.call  # freeing the parent's session or CUDA events here could crash
        self.call = self.job = None
        self.listeners.active = []
        self.timeline.reset(thread=None)


def _span_cost() -> float:
    """What timing one span costs on this machine, for the report's estimate of our own cost."""
    timeline, rounds = Timeline(), []
    for _ in range(5):
        began = clock.now()
        for _ in range(40):
            timeline.leave(timeline.enter(PHASE["other"]))
        rounds.append((clock.now() - began) / 40e9)
    return min(rounds)


def _after_fork() -> None:
    for recorder in list(_recorders):
        recorder._go_inert()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
