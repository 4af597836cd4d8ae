"""Turns each step's action into the start, the steps and the end of cycles."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..faults import Faults
from ..phases import GENERATE, ROLLOUT
from ..record import clock
from ..record.labels import PHASE, SpanLabel
from ..record.passes import Pass
from ..record.sampling.switching import usual_switch_interval
from ..record.timeline import Row, Span, Timeline
from ..schedule import ACTIVE, ACTIVE_AND_SAVE, SKIP, WARMUP, AutoSchedule, ProfilerAction, as_cyclic
from ..settings import Settings
from ..store.schema import BETWEEN_STEPS, CYCLE_LEFT_OUT, CycleNote
from ..text import storable
from ..traces.pending import Mark
from .cycle import MAX_MARKS, Counters, Cycle
from .exporter import Exporter
from .heap import HeapTrimmer
from .memory_watch import MemoryWatch
from .modules import ModuleSpans
from .pacing import Pacing
from .requests import SlowdownWatch, TraceRequest
from .saver import MAX_WAITING_BYTES, MAX_WAITING_CYCLES, Saver
from .torch_session import TorchSession, another_is_live

MAX_CYCLE_STEPS = 1_000
MAX_CYCLE_BYTES = 4 * 10**9
_BACKWARD, _OPTIMIZER = PHASE["backward"], PHASE["optimizer"]


@dataclass(eq=False)
class Tracer:
    """Lives for one attempt. What it spends on sessions and exports is the `profiler` phase."""

    _settings: Settings
    timeline: Timeline
    _exporter: Exporter
    saver: Saver
    _faults: Faults
    _rank: int
    _find_model: Callable[[], Any]  # gives None if the trainer knows none
    _add_event: Callable[..., None]  # to the record

    def __post_init__(self) -> None:
        self.rank_traces = self._settings.ranks is None or self._rank in self._settings.ranks
        self.cycle: Cycle | None = None
        # The trainer's own open spans, such as Composer's event/epoch, with their marks in the cycle.
        self._trainer_spans: dict[SpanLabel, Mark | None] = {}
        self.requests: deque[TraceRequest] = deque()
        # Gives the system's counters, for a cycle's first and last moment.
        self.read_counters: Callable[[], Counters] = dict
        slowdown = self._settings.slowdown
        self.slowdown = SlowdownWatch(slowdown) if slowdown and self.rank_traces else None
        # Whether there has been a trace, or a warning or an event that says why not.
        self.has_tried = False
        self.pacing = Pacing(self._gpu_utilization, self._note_left_out)
        # torch never detaches it, so only the first cycle on a GPU has a lasting cost.
        self._is_cupti_attached = False
        self._heap = HeapTrimmer()
        self._failed_schedule: object = None
        self._memory_watch: MemoryWatch | None = None
        # Set once the job's GPU is found. Cycles that begin after that record its kernels.
        self.cuda_device: int | None = None
        self._skips_rest_of_cycle = False  # after it was cut, or left out
        self._previous_action = SKIP

    def start(self) -> None:
        """Gets ready for a call."""
        self.cuda_device, self._skips_rest_of_cycle = None, False

    def row_ends(self, row: Row, position: int) -> None:
        if not isinstance(schedule := self._settings.schedule, AutoSchedule):
            return
        self.pacing.observe(row)
        cycle = self.cycle
        if not (cycle and cycle.modules) or cycle.is_recording:
            return
        if row.stream == cycle.owner.gap.stream and not row.flags & BETWEEN_STEPS:  # the warm-up step
            microbatches = max(1, sum(span.label is _BACKWARD for span in row.spans))
            repeats = cycle.modules.most_repeats / microbatches
            if not self.pacing.keeps_cycle(schedule, cycle.owner, cycle.modules.calls, repeats):
                self._note_left_out(cycle.owner.name)

    @property
    def is_tracing(self) -> bool:
        return self.cycle is not None and self.cycle.suspended_at is None

    def _is_paced(self, cycle: Cycle) -> bool:
        return isinstance(self._settings.schedule, AutoSchedule) and cycle.request is None

    def pass_opens(self, stream: str, depth: int) -> None:
        """Keeps a generation or a rollout out of a cycle that is held to a budget.

        The trace leaves such a pass out anyway. But torch cannot pause a session, which would record the
        thousands of calls first. So a session that has seen no model yet starts anew after the pass, and any
        other ends here, with the steps that have had their update.
        """
        cycle = self.cycle
        if stream not in (GENERATE, ROLLOUT) or not (cycle and cycle.session and self._is_paced(cycle)):
            return
        if not (cycle.is_recording and cycle.modules and cycle.modules.calls):
            cycle.suspended_at = depth
            self._as_profiler(cycle.stop_session)
            return
        step = cycle.owner.step
        if step and not (step.phases[_BACKWARD.phase] and step.phases[_OPTIMIZER.phase]):
            cycle.cancel_step()
        if not cycle.steps:
            self._note_left_out(cycle.owner.name)
        self._skips_rest_of_cycle = step is None or cycle.owner.action is not ACTIVE_AND_SAVE
        self.end_cycle(is_whole=True)

    def pass_closed(self, depth: int) -> None:
        if (cycle := self.cycle) and cycle.suspended_at == depth:
            cycle.suspended_at = None
            self._as_profiler(lambda: self._resume(cycle))

    def _resume(self, cycle: Cycle) -> None:
        self._open_session(cycle)
        if cycle.session and cycle.is_recording:
            cycle.session.start()
        if cycle.session and cycle.modules:
            cycle.modules.start()

    def _as_profiler(self, work: Callable[[], object]) -> None:
        span = self.timeline.enter(PHASE["profiler"])
        with self._faults.guard("tracing"), usual_switch_interval():
            work()
        self.timeline.leave(span)

    def traces(self, stream: str, by_default: bool) -> bool:
        """Tells whether the schedule is asked about a stream's steps on this rank."""
        chosen = self._settings.trace_streams
        return self.rank_traces and (by_default if chosen is None else stream in chosen)

    def watch_for_slowdown(self, stream: str, step_ns: int) -> None:
        """Asks for a trace if this untraced step is the latest of several slow ones."""
        if self.slowdown and (request := self.slowdown.observe(stream, step_ns)):
            self.requests.append(request)

    def decide(self, pass_: Pass, number: int) -> ProfilerAction:
        """Gives the action of the step that is about to begin, with the session made ready for it."""
        action = self._ask_schedule(pass_) if pass_.is_traced else SKIP
        if action is SKIP and self.cycle is None and not self.requests:
            self._skips_rest_of_cycle = self._skips_rest_of_cycle and not pass_.is_traced
            self._previous_action = SKIP
            return SKIP
        span = self.timeline.enter(PHASE["profiler"])
        try:
            return self._serve_request(pass_, number) or self._follow(pass_, action)
        except Exception as error:
            self._faults.failed("tracing", error)
            self.end_cycle(is_whole=False)
            return SKIP
        finally:
            self._previous_action = action
            self.timeline.leave(span)

    def _gpu_utilization(self) -> float | None:
        return self.read_counters().get("gpu", {}).get("utilization_percent")

    def _note_left_out(self, stream: str, lasting_share: float | None = None) -> None:
        self.has_tried = True
        self._add_event(CYCLE_LEFT_OUT, stream=storable(stream), lasting_share=lasting_share)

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
            if isinstance(schedule, AutoSchedule):
                on_gpu = self.cuda_device is not None
                attaches_cupti = on_gpu and self._settings.torch.enabled and not self._is_cupti_attached
                return self.pacing.action(schedule, pass_, on_gpu, attaches_cupti)
            return ProfilerAction(pass_.ask(schedule))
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
        if self.cycle is None and (is_new_warm_up or not self._skips_rest_of_cycle):
            self._open_cycle(pass_)
        if self.cycle is None:
            self._skips_rest_of_cycle = action is not ACTIVE_AND_SAVE
            return SKIP
        if action is not WARMUP and not self.cycle.is_recording:
            self._start_recording(self.cycle)
        elif action is WARMUP and self.cycle.session and self._is_paced(self.cycle):
            self._time_modules(self.cycle)  # only to count their calls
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
            self._skips_rest_of_cycle = cycle.owner.action is not ACTIVE_AND_SAVE or cycle.owner.step is None
            self.has_tried = True
            self.end_cycle(is_whole=False)
            if cycle.request:
                cycle.request.is_done = True

    def _open_cycle(self, pass_: Pass, request: TraceRequest | None = None) -> None:
        if self.saver.is_behind:
            self.has_tried = True
            self._faults.warn(
                "backlog",
                f"traces come faster than they are saved ({MAX_WAITING_CYCLES} cycles or "
                f"{MAX_WAITING_BYTES / 1e9:g} GB wait). Cycles are left out until that clears.",
            )
            return
        self.saver.warm_up()
        self.cycle = cycle = Cycle(pass_, request)
        self._skips_rest_of_cycle = False
        if self._settings.torch.enabled:
            self._open_session(cycle)

    def _open_session(self, cycle: Cycle) -> None:
        if another_is_live():
            self._give_way()
        else:
            try:
                cycle.session = TorchSession(self._settings.torch, self.cuda_device, self._give_way)
                cycle.session.warm_up()
                self._is_cupti_attached |= self.cuda_device is not None
                if self._memory_watch is None:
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
            if cycle.modules:  # a span of the warm-up may be open, and cannot be ended in a live session
                cycle.modules.stop()
            cycle.session.start()
            self._time_modules(cycle)
        cycle.is_recording = True
        self.add_counters(counters)
        self._trainer_spans = {label: cycle.open(label, clock.now()) for label in self._trainer_spans}

    def _time_modules(self, cycle: Cycle) -> None:
        with self._faults.guard("timing the modules"):
            if cycle.modules:
                cycle.modules.stop()
            cycle.modules = ModuleSpans(self._find_model())
            cycle.modules.start()

    def open_trainer_span(self, label: SpanLabel, action: ProfilerAction) -> None:
        """Begins a span that only JSONTraceHandler's files show, such as Composer's `event/batch`."""
        cycle = self.cycle if action not in (SKIP, WARMUP) else None
        self._trainer_spans[label] = cycle.open(label, clock.now()) if cycle else None

    def close_trainer_span(self, label: SpanLabel) -> None:
        if (mark := self._trainer_spans.pop(label, None)) and self.cycle:
            self.cycle.close(mark, clock.now())

    def add_counters(self, counters: Counters) -> None:
        if (cycle := self.cycle) and cycle.is_recording:
            for name, values in counters.items():
                cycle.add_counter(name, values, (name.partition("/")[0],))

    def add_overlap(self, span: Span) -> None:
        """Shows a span that has ended, such as a garbage collection, if its step is being traced."""
        if (cycle := self.cycle) and cycle in self.timeline.watchers and cycle.pause is None:
            cycle.close(cycle.open(span.label, span.start, is_now=False), span.end)

    def step_begins(self, pass_: Pass, number: int) -> None:
        if self.cycle and pass_.action is not WARMUP:
            self.cycle.begin_step(number)
            self.timeline.watch(self.cycle)

    def step_ended(self, pass_: Pass, is_cancelled: bool) -> None:
        cycle = self.cycle
        if cycle is None or cycle.owner is not pass_ or pass_.action is WARMUP:
            return
        self.timeline.unwatch(cycle)
        if is_cancelled:
            cycle.cancel_step()
        elif pass_.action is not ACTIVE:
            self.end_cycle(is_whole=True)

    def end_cycle(self, is_whole: bool) -> None:
        if (cycle := self.cycle) is None:
            return
        self.timeline.unwatch(cycle)
        span = self.timeline.enter(PHASE["profiler"])
        with self._faults.guard("tracing"), usual_switch_interval():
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
                self._exporter.export(cycle, self._note(cycle, is_whole), ended, session)
            del session  # freeing its events takes time too
            self._heap.cycle_ended()
        if request := cycle.request:
            request.steps_left -= len(cycle.steps)
            request.is_done = request.steps_left <= 0
        self.timeline.leave(span)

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
