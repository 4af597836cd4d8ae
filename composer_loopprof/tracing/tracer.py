"""The gate: turns each step's action into the start, the steps and the end of cycles."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..faults import Faults
from ..record import clock
from ..record.labels import PHASE, SpanLabel
from ..record.passes import Pass
from ..record.sampling.thread import patient_samplers
from ..record.timeline import Row, Span, Timeline
from ..schedule import (
    ACTIVE,
    ACTIVE_AND_SAVE,
    SKIP,
    WARMUP,
    AutoSchedule,
    DefaultSchedule,
    ProfilerAction,
    as_cyclic,
)
from ..settings import Settings
from ..store.notes import CycleNote
from ..text import counted, storable
from ..traces.pending import Mark
from .budget import FREE_CYCLES, SHARE, Budget
from .cycle import MAX_MARKS, Counters, Cycle
from .exporter import Exporter
from .heap import HeapTrimmer
from .memory_watch import MemoryWatch
from .modules import ModuleSpans
from .pacing import Pacing
from .requests import TraceRequest
from .saver import MAX_WAITING_BYTES, MAX_WAITING_CYCLES, Saver
from .torch_session import TorchSession, another_is_live

MAX_CYCLE_STEPS = 1_000
MAX_CYCLE_BYTES = 4 * 10**9


@dataclass(eq=False)
class Tracer:
    """Lives for one attempt. What it spends on sessions and exports is the `profiler` phase."""

    _settings: Settings
    _timeline: Timeline
    _exporter: Exporter
    _saver: Saver
    _faults: Faults
    _rank: int
    _timestamp: Callable[[], Any]

    def __post_init__(self) -> None:
        self.rank_traces = self._settings.ranks is None or self._rank in self._settings.ranks
        self.cycle: Cycle | None = None
        # The host's own spans that are open, such as Composer's event/epoch, with their marks in the cycle.
        self._host_spans: dict[SpanLabel, Mark | None] = {}
        self.requests: deque[TraceRequest] = deque()
        # Gives the system's counters, for a cycle's first and last moment.
        self.read_counters: Callable[[], Counters] = dict
        # Gives the model that the host trains, if it knows one.
        self.find_model: Callable[[], Any] = lambda: None
        # Whether there has been a trace, or a warning that says why not.
        self.has_tried = False
        self._budget, self._pacing = Budget(), Pacing()
        self._heap = HeapTrimmer()
        self._failed_schedule: object = None
        self._memory_watch: MemoryWatch | None = None
        # Set once the job's GPU is found. Cycles that begin after that record its kernels.
        self.cuda_device: int | None = None
        self._sits_out = False
        self._previous_action = SKIP

    def start(self) -> None:
        """Gets ready for a call."""
        self.cuda_device, self._sits_out = None, False

    def row_ends(self, row: Row, phase_totals: list[int], position: int) -> None:
        if isinstance(self._settings.schedule, AutoSchedule):
            self._pacing.observe(row)
        elif isinstance(self._settings.schedule, DefaultSchedule):
            self._budget.observe(row)

    def is_saving(self, reason: str) -> bool:
        return self._saver.holds(reason)

    def decide(self, pass_: Pass, number: int) -> ProfilerAction:
        """Gives the action of the step that is about to begin, with the session made ready for it."""
        action = self._ask_schedule(pass_) if pass_.is_traced else SKIP
        if action is SKIP and self.cycle is None and not self.requests:
            self._sits_out = self._sits_out and not pass_.is_traced
            self._previous_action = SKIP
            return SKIP
        if self._is_over_budget(pass_, action):
            action = SKIP
            if not self.requests:
                return SKIP
        span = self._timeline.enter(PHASE["profiler"])
        try:
            return self._serve_request(pass_, number) or self._follow(pass_, action)
        except Exception as error:
            self._faults.failed("tracing", error)
            self.end_cycle(is_whole=False)
            return SKIP
        finally:
            self._previous_action = action
            self._timeline.leave(span)

    def _is_over_budget(self, pass_: Pass, action: ProfilerAction) -> bool:
        """Tells whether this step belongs to a cycle that its schedule's budget does not allow."""
        schedule = self._settings.schedule
        if self.cycle is not None or not isinstance(schedule, AutoSchedule | DefaultSchedule):
            return False
        if action is WARMUP and isinstance(schedule, AutoSchedule):
            self._sits_out = not self._pacing.allows_cycle(pass_.gap.stream, schedule.budget)
        elif action is WARMUP:
            self._sits_out = not self._budget.allows_cycle()
            if self._sits_out:
                self._faults.warn(
                    "budget",
                    f"no schedule was given, so after {FREE_CYCLES} cycles an epoch is traced only while "
                    f"tracing has cost under {SHARE:.0%} of the run. Your own schedule is followed exactly.",
                )
        return self._sits_out

    def _serve_request(self, pass_: Pass, number: int) -> ProfilerAction | None:
        """A request goes before the schedule, and goes on in the next epoch if this one is too short."""
        while self.requests and self.requests[0].is_done:
            self.requests.popleft()
        request: TraceRequest | None
        if self.cycle and self.cycle.request and self.cycle.owner is not pass_:
            return SKIP
        if self.cycle and self.cycle.request:
            request = self.cycle.request
        elif request := next(
            (d for d in list(self.requests) if not d.is_done and d.takes(pass_.name, number)), None
        ):
            if self.cycle and self.cycle.owner is not pass_ and self.cycle.owner.action is ACTIVE_AND_SAVE:
                return None  # it would cut a scheduled cycle in its last step
            self.end_cycle(is_whole=False)
        else:
            return None
        is_new, request.has_begun = self.cycle is None, True
        if pass_.is_main:
            request.stream = pass_.name
        if is_new:
            self._open_cycle(pass_, request)
        elif self.cycle:
            self._hold_limits(self.cycle)
        if self.cycle is None:
            request.is_done = True
            return SKIP
        if is_new and self.cuda_device is not None:  # CUPTI's first step is not like the others
            return WARMUP
        if not self.cycle.is_recording:
            self._start_recording(self.cycle)
        return ACTIVE if request.steps_left - len(self.cycle.steps) > 1 else ACTIVE_AND_SAVE

    def _ask_schedule(self, pass_: Pass) -> ProfilerAction:
        schedule = self._settings.schedule
        if schedule is self._failed_schedule:
            return SKIP
        try:
            if (action := pass_.ask(schedule)) is SKIP:
                return SKIP
            if self.cuda_device is None and isinstance(schedule, AutoSchedule):
                return schedule.without_a_gpu(action)
            return action if type(action) is ProfilerAction else ProfilerAction(action)
        except Exception as error:
            self._faults.failed("the schedule", error, "It is switched off; steps are still timed.")
            self._failed_schedule, self.has_tried = schedule, True
            return SKIP

    def _follow(self, pass_: Pass, action: ProfilerAction) -> ProfilerAction:
        if cycle := self.cycle:
            if cycle.owner is not pass_:
                # A pass inside the owner's step. There is one session, so a traced pass takes it over.
                if action is not SKIP:
                    self.end_cycle(is_whole=cycle.owner.action is ACTIVE_AND_SAVE)
            elif action is SKIP or (action is WARMUP and cycle.is_recording):
                self.end_cycle(is_whole=False)
        if self.cycle:
            self._hold_limits(self.cycle)
        if action is SKIP:
            return SKIP
        # The rest of a cycle that was cut or left out lasts until the next warm-up begins.
        is_new_warm_up = action is WARMUP and self._previous_action is not WARMUP
        if self.cycle is None and (is_new_warm_up or not self._sits_out):
            self._open_cycle(pass_)
        if self.cycle is None:
            self._sits_out = action is not ACTIVE_AND_SAVE
            return SKIP
        if action is not WARMUP and not self.cycle.is_recording:
            self._start_recording(self.cycle)
        return action

    def _hold_limits(self, cycle: Cycle) -> None:
        cycle.age += 1
        steps = len(cycle.steps) if cycle.is_recording else cycle.age
        if steps >= MAX_CYCLE_STEPS or cycle.is_full or (self._memory_watch and self._memory_watch.is_over):
            self._cut_at_limit()

    def _cut_at_limit(self) -> None:
        limits = (
            f"{MAX_CYCLE_STEPS:,} steps, {MAX_MARKS:,} markers or an estimated {MAX_CYCLE_BYTES / 1e9:g} GB"
        )
        self._cut("long cycle", f"a cycle reached a limit ({limits}).")

    def _cut_at_compile(self) -> None:
        self._cut("stacks", "torch.compile ran in a cycle with stacks, which would record the compiler too.")

    def _cut(self, topic: str, cause: str) -> None:
        """Ends the cycle early, between two steps or in the middle of one."""
        if cycle := self.cycle:
            self._faults.warn(topic, f"{cause} It is saved as partial, and the rest of it is not traced.")
            self._sits_out = cycle.owner.action is not ACTIVE_AND_SAVE or cycle.owner.step is None
            self.has_tried = True
            self.end_cycle(is_whole=False)
            if cycle.request:
                cycle.request.is_done = True

    def _open_cycle(self, pass_: Pass, request: TraceRequest | None = None) -> None:
        if self._saver.is_behind:
            self.has_tried = True
            self._faults.warn(
                "backlog",
                f"traces come faster than they are saved ({MAX_WAITING_CYCLES} cycles or "
                f"{MAX_WAITING_BYTES / 1e9:g} GB wait). Cycles are left out until that clears.",
            )
            return
        self._saver.warm_up()
        self.cycle = cycle = Cycle(pass_, request)
        self._sits_out = False
        if not self._settings.torch.enabled:
            return
        if another_is_live():
            self._give_way()
        else:
            try:
                cycle.session = TorchSession(self._settings.torch, self.cuda_device, self._give_way)
                cycle.session.warm_up()
                self._memory_watch = MemoryWatch(MAX_CYCLE_BYTES, self._cut_at_limit, self._faults)
            except Exception as error:
                self._faults.failed("torch.profiler", error, "This trace holds markers only.")
                cycle.stop_session()

    def _give_way(self) -> None:
        self._faults.warn(
            "session", "another torch.profiler session is live, so this trace holds markers only."
        )
        with self._faults.guard("torch.profiler"):
            if self.cycle:
                self.cycle.stop_session()

    def _start_recording(self, cycle: Cycle) -> None:
        counters = self.read_counters()
        if cycle.session and self._memory_watch:
            self._memory_watch.start(self._cut_at_compile if self._settings.torch.with_stack else None)
            cycle.session.start()
            with self._faults.guard("timing the modules"):
                cycle.modules = ModuleSpans(self.find_model())
                cycle.modules.start()
        cycle.is_recording = True
        self.add_counters(counters)
        self._host_spans = {label: cycle.open(label, clock.now()) for label in self._host_spans}

    def open_host_span(self, label: SpanLabel, action: ProfilerAction) -> None:
        cycle = self.cycle if action not in (SKIP, WARMUP) else None
        self._host_spans[label] = cycle.open(label, clock.now()) if cycle else None

    def close_host_span(self, label: SpanLabel) -> None:
        if (mark := self._host_spans.pop(label, None)) and self.cycle:
            self.cycle.close(mark, clock.now())

    def add_counters(self, counters: Counters) -> None:
        if (cycle := self.cycle) and cycle.is_recording:
            for name, values in counters.items():
                cycle.add_counter(name, values, (name.partition("/")[0],))

    def add_overlap(self, span: Span) -> None:
        """Shows a span that has ended, such as a garbage collection, if its step is being traced."""
        if (cycle := self.cycle) and cycle in self._timeline.watchers and cycle.pause is None:
            cycle.close(cycle.open(span.label, span.start, is_now=False), span.end)

    def step_begins(self, pass_: Pass, number: int) -> None:
        if self.cycle and pass_.action is not WARMUP:
            self.cycle.begin_step(number)
            self._timeline.watch(self.cycle)

    def step_ended(self, pass_: Pass, is_cancelled: bool) -> None:
        cycle = self.cycle
        if cycle is None or cycle.owner is not pass_ or pass_.action is WARMUP:
            return
        self._timeline.unwatch(cycle)
        if is_cancelled:
            cycle.cancel_step()
        elif pass_.action is not ACTIVE:
            self.end_cycle(is_whole=True)

    def end_cycle(self, is_whole: bool) -> None:
        if (cycle := self.cycle) is None:
            return
        self._timeline.unwatch(cycle)
        span = self._timeline.enter(PHASE["profiler"])
        with self._faults.guard("tracing"), patient_samplers():
            try:
                self._stop_memory_watch()
                if cycle.steps:
                    self.add_counters(self.read_counters())
                self.cycle, ended = None, clock.now()
                session = cycle.stop_session()
            except BaseException:
                # A signal can come anywhere above, and a session left on crashes the process at exit.
                self.cycle = None
                cycle.stop_session()
                self._stop_memory_watch()
                raise
            if session and session.device_error:
                self._faults.gpu_error(session.device_error)
                is_whole = False
            if cycle.steps:
                self.has_tried = True
                note = self._note(cycle, is_whole)
                marks, modules = cycle.end_marks(ended), []
                with self._faults.guard("naming the modules"):
                    modules = cycle.modules.names() if cycle.modules else []
                self._exporter.export(note, marks, modules, cycle.thread_names, session, self._timestamp())
            del session  # freeing its events takes time too
            self._heap.cycle_ended()
        if request := cycle.request:
            request.steps_left -= len(cycle.steps)
            request.is_done = request.steps_left <= 0
        self._timeline.leave(span)

    def _stop_memory_watch(self) -> None:
        if self._memory_watch:
            self._memory_watch.stop()
            self._memory_watch = None

    def _note(self, cycle: Cycle, is_whole: bool) -> CycleNote:
        cyclic = None if cycle.request else as_cyclic(self._settings.schedule)
        return CycleNote(
            stream=storable(cycle.owner.name),
            epoch=cycle.owner.epoch,
            rank=self._rank,
            steps=cycle.steps,
            partial=not is_whole or (cyclic is not None and len(cycle.steps) < cyclic.active),
            reason=cycle.request.reason if cycle.request else "schedule",
        )


def why_never_active(settings: Settings, streams: set[str], longest_traced_pass: int | None) -> str:
    if longest_traced_pass is None:
        wanted, found = ", ".join(sorted(settings.trace_streams or ())), ", ".join(sorted(streams))
        return f"trace_streams names {wanted or 'no stream'}, and this call ran {found}"
    batches = counted(longest_traced_pass, "batch")
    if isinstance(settings.schedule, AutoSchedule):
        return (
            f"auto_schedule traces after {AutoSchedule.FIRST_STEP} steps, once start-up and compiles are over"
        )
    if cyclic := as_cyclic(settings.schedule):
        before = cyclic.steps_before_trace
        return (
            f"skip_first + wait + warmup take the first {before} of each epoch, and the longest had {batches}"
        )
    return f"it returned only SKIP or WARMUP; the longest epoch had {batches}"
