"""The gate: turns each step's action into the start, the steps and the end of cycles."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ..faults import Faults
from ..schedule import ACTIVE, ACTIVE_AND_SAVE, SKIP, WARMUP, ProfilerAction, as_cyclic
from ..settings import Settings
from ..store.cycles import CycleNote
from ..store.saver import MAX_WAITING_BYTES, MAX_WAITING_CYCLES
from ..words import counted, storable
from . import clock
from .accounts import PHASE, Account
from .cycle import MAX_MARKS, Cycle
from .demands import Demand
from .exporter import Exporter
from .passes import Pass
from .system import Counters, SystemSampler
from .timeline import Timeline
from .torch_session import TorchSession, another_is_live

MAX_CYCLE_STEPS = 1_000
MAX_CYCLE_BYTES = 4 * 10**9


class Tracer:
    """Lives for one call. What it spends on sessions and exports is the `profiler` phase."""

    def __init__(
        self,
        settings: Settings,
        timeline: Timeline,
        exporter: Exporter,
        sampler: SystemSampler,
        rank: int,
        cuda_device: int | None,
        timestamp: Callable[[], Any],
        open_events: dict[int, Account],
        faults: Faults,
    ) -> None:
        self._settings, self._timeline, self._exporter, self._sampler = settings, timeline, exporter, sampler
        self._rank, self._cuda_device, self._timestamp = rank, cuda_device, timestamp
        self._open_events, self._faults = open_events, faults
        self.cycle: Cycle | None = None
        self.event_marks: dict[int, Any] = {}
        self.demands: deque[Demand] = deque()
        self.was_active = False
        self._schedule_failed = "the schedule" in faults.seen
        self._sits_out = False
        self._steps_in_session = 0
        self._resident_bytes = 0

    def decide(self, stream: Pass, number: int) -> ProfilerAction:
        """The action of the step that is about to begin, with the session made ready for it."""
        action = self._ask_schedule(stream) if stream.is_traced and not self._schedule_failed else SKIP
        if action is SKIP and self.cycle is None and not self.demands:
            self._sits_out = self._sits_out and not stream.is_traced
            return SKIP
        span = self._timeline.enter(PHASE["profiler"])
        try:
            return self._serve_demand(stream, number) or self._follow(stream, action)
        except Exception as error:
            self._faults.failed("tracing", error)
            self.end_cycle(is_whole=False)
            return SKIP
        finally:
            self._timeline.leave(span)

    def _serve_demand(self, stream: Pass, number: int) -> ProfilerAction | None:
        """A demand goes before the schedule, and goes on in the next epoch if this one is too short."""
        while self.demands and self.demands[0].is_done:
            self.demands.popleft()
        demand: Demand | None
        if self.cycle and self.cycle.demand and self.cycle.owner is not stream:
            return SKIP
        if self.cycle and self.cycle.demand:
            demand = self.cycle.demand
        elif demand := next(
            (d for d in list(self.demands) if not d.is_done and d.takes(stream.name, number)), None
        ):
            if self.cycle and self.cycle.owner is not stream and self.cycle.owner.action is ACTIVE_AND_SAVE:
                return None  # it would cut a scheduled cycle in its last step
            self.end_cycle(is_whole=False)
        else:
            return None
        is_new, demand.has_begun = self.cycle is None, True
        if stream.is_main:
            demand.stream = stream.name
        if is_new:
            self._open_cycle(stream, demand)
        elif self.cycle and self.cycle.is_recording:
            self._hold_limits(self.cycle)
        if self.cycle is None:
            demand.is_done = True
            return SKIP
        if is_new and self._cuda_device is not None:  # CUPTI's first step is not like the others
            return WARMUP
        if not self.cycle.is_recording:
            self._start_recording(self.cycle)
        return ACTIVE if demand.steps_left - len(self.cycle.steps) > 1 else ACTIVE_AND_SAVE

    def _ask_schedule(self, stream: Pass) -> ProfilerAction:
        try:
            action = self._settings.schedule(stream.state)
            return action if type(action) is ProfilerAction else ProfilerAction(action)
        except Exception as error:
            self._schedule_failed = True
            self._faults.failed("the schedule", error, "It is switched off; steps are still timed.")
            return SKIP

    def _follow(self, stream: Pass, action: ProfilerAction) -> ProfilerAction:
        if cycle := self.cycle:
            if cycle.owner is not stream:
                # A pass inside the owner's step. There is one session, so a traced pass takes it over.
                if action is not SKIP:
                    self.end_cycle(is_whole=cycle.owner.action is ACTIVE_AND_SAVE)
            elif action is SKIP or (action is WARMUP and cycle.is_recording):
                self.end_cycle(is_whole=False)
        if self.cycle and self.cycle.is_recording:
            self._hold_limits(self.cycle)
        if action is SKIP:
            return SKIP
        if self.cycle is None and not (self._sits_out and action is not WARMUP):
            self._open_cycle(stream)
        if self.cycle is None:
            self._sits_out = action is not ACTIVE_AND_SAVE
            return SKIP
        if action is not WARMUP and not self.cycle.is_recording:
            self._start_recording(self.cycle)
        return action

    def _hold_limits(self, cycle: Cycle) -> None:
        self._steps_in_session += 1
        resident = self._sampler.resident_bytes()
        if self._steps_in_session == 1:  # the first step may allocate the optimizer's state
            self._resident_bytes = resident
        if (
            self._steps_in_session >= MAX_CYCLE_STEPS
            or cycle.is_full
            or resident - self._resident_bytes > MAX_CYCLE_BYTES
        ):
            self._faults.warn(
                "long cycle",
                f"a cycle reached a limit ({MAX_CYCLE_STEPS:,} steps, {MAX_MARKS:,} markers or "
                f"{MAX_CYCLE_BYTES / 1e9:g} GB). It is saved as partial, and the rest of it is not traced.",
            )
            self._sits_out = cycle.owner.action is not ACTIVE_AND_SAVE or cycle.owner.step is None
            self.end_cycle(is_whole=False)

    def _open_cycle(self, stream: Pass, demand: Demand | None = None) -> None:
        if self._exporter.warm_up().is_behind:
            self.was_active = True
            self._faults.warn(
                "backlog",
                f"traces come faster than they are saved ({MAX_WAITING_CYCLES} cycles or "
                f"{MAX_WAITING_BYTES / 1e9:g} GB wait). Cycles are left out until that clears.",
            )
            return
        self.cycle = cycle = Cycle(stream, demand)
        self._sits_out, self._steps_in_session = False, 0
        if not self._settings.torch.enabled:
            return
        if another_is_live():
            self._give_way()
        else:
            with self._faults.guard("torch.profiler"):
                cycle.session = TorchSession(self._settings.torch, self._cuda_device, self._give_way)

    def _give_way(self) -> None:
        self._faults.warn(
            "session", "another torch.profiler session is live, so this trace holds markers only."
        )
        with self._faults.guard("torch.profiler"):
            if self.cycle:
                self.cycle.stop_session()

    def _start_recording(self, cycle: Cycle) -> None:
        counters = self._sampler.sample()
        if cycle.session:
            cycle.session.start()
        cycle.is_recording = True
        self.add_counters(counters)
        self.event_marks = {
            key: cycle.open(account, clock.now()) for key, account in self._open_events.items()
        }

    def add_counters(self, counters: Counters) -> None:
        if (cycle := self.cycle) and cycle.is_recording:
            for name, values in counters.items():
                cycle.add_counter(name, values, (name.partition("/")[0],))

    def step_begins(self, stream: Pass, number: int) -> None:
        if self.cycle and stream.action is not WARMUP:
            self.cycle.begin_step(number)
            self._timeline.watch(self.cycle)

    def step_ended(self, stream: Pass, is_cancelled: bool) -> None:
        cycle = self.cycle
        if cycle is None or cycle.owner is not stream or stream.action is WARMUP:
            return
        self._timeline.unwatch(cycle)
        if is_cancelled:
            cycle.cancel_step()
        elif stream.action is not ACTIVE:
            self.end_cycle(is_whole=True)

    def end_cycle(self, is_whole: bool) -> None:
        if (cycle := self.cycle) is None:
            return
        self._timeline.unwatch(cycle)
        span = self._timeline.enter(PHASE["profiler"])
        with self._faults.guard("tracing"):
            try:
                if cycle.steps:
                    self.add_counters(self._sampler.sample())
            finally:
                self.cycle, ended = None, clock.now()
                session = cycle.stop_session()
            if cycle.steps:
                self.was_active = True
                note = self._note(cycle, is_whole)
                self._exporter.export(
                    note, cycle.end_marks(ended), cycle.thread_names, session, self._timestamp()
                )
            del session  # freeing its events takes time too
        if demand := cycle.demand:
            demand.steps_left -= len(cycle.steps)
            demand.is_done = demand.steps_left <= 0
        self._timeline.leave(span)

    def _note(self, cycle: Cycle, is_whole: bool) -> CycleNote:
        cyclic = None if cycle.demand else as_cyclic(self._settings.schedule)
        return CycleNote(
            stream=storable(cycle.owner.name),
            epoch=cycle.owner.epoch,
            rank=self._rank,
            steps=cycle.steps,
            partial=not is_whole or (cyclic is not None and len(cycle.steps) < cyclic.active),
            reason=cycle.demand.reason if cycle.demand else "schedule",
        )


def why_never_active(settings: Settings, streams: set[str], longest_traced_pass: int | None) -> str:
    if longest_traced_pass is None:
        wanted, found = ", ".join(sorted(settings.trace_streams or ())), ", ".join(sorted(streams))
        return f"trace_streams names {wanted or 'no stream'}, and this call ran {found}"
    batches = counted(longest_traced_pass, "batch")
    if cyclic := as_cyclic(settings.schedule):
        before = cyclic.skip_first + cyclic.wait + cyclic.warmup
        return (
            f"skip_first + wait + warmup take the first {before} of each epoch, and the longest had {batches}"
        )
    return f"it returned only SKIP or WARMUP; the longest epoch had {batches}"
