"""Times a step of torch's pipeline schedules, which runs one batch through this rank's stages in pieces."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ...record.batches import samples_in
from ...record.labels import PHASE
from ...record.timeline import Span
from .global_patches import OnReturn
from .loop import Loop

if TYPE_CHECKING:
    from .watcher import PhaseWatcher

WAIT = "pipeline wait"


class Pipelines:
    """The part of a `PhaseWatcher` that tells its loop of a schedule's step as of one call of the model."""

    def __init__(self, watcher: "PhaseWatcher[Any]") -> None:
        self._watcher = watcher
        self.is_running = False
        # Not 0 until the batch's size is known. A stage in the middle is given only microbatches.
        self._uncounted_microbatches = 0

    def start(self) -> None:
        self._watcher.patches.after_import("torch.distributed.pipelining.schedules", self._watch_schedules)

    def _watch_schedules(self, module: ModuleType) -> None:
        for kind in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
            self._watcher.patches.patch(kind, "step", self._step_starts)

    def _step_starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        watcher, schedule = self._watcher, args[0]
        if self.is_running or watcher.opaque_spans or not (loop := watcher.started_loop()):
            return None
        watcher.leave_model()
        stages = getattr(schedule, "_stages", None) or [schedule._stage]
        if not loop.is_timed(PHASE["forward"], stages[0].submod):
            return None
        batch = args[1] if len(args) > 1 else kwargs.get("target")
        loop.call_starts(watcher.models.of(stages[0].submod), batch)
        if schedule._has_backward and torch.is_grad_enabled():
            loop.backward_starts()  # some schedules get all their gradients from `autograd.grad`
        self.is_running, self._uncounted_microbatches = True, schedule._n_microbatches * (batch is None)
        waits = _Waits(loop)

        def ends(_: Any) -> None:
            self.is_running = False
            waits.end()
            watcher.tell_if_back_in_script()

        return ends

    def microbatch_starts(self, loop: Loop, inputs: Any) -> None:
        if self._uncounted_microbatches and (samples := samples_in(inputs)):
            loop.got_samples(self._uncounted_microbatches * samples)
        self._uncounted_microbatches = 0


class _Waits:
    """Charges the time between a stage's passes to the pass that it waited for, and sums it as a marker."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._span, self._total = loop, loop.timeline.enter(PHASE["forward"]), 0
        self._phase = self._span.label.phase
        loop.timeline.watch(self)

    def entered(self, span: Span) -> None:
        if span.parent is self._span and span.label in (PHASE["forward"], PHASE["backward"]):
            self._phase = span.label.phase
            self._charge()

    def left(self, span: Span) -> None:
        """Nothing is known of the next wait yet."""

    def _charge(self) -> None:
        waited, self._span.own = self._span.own, 0
        self._span.phase_totals[self._phase] += waited
        self._total += waited

    def end(self) -> None:
        timeline, span = self._loop.timeline, self._span
        timeline.unwatch(self)
        if timeline.top is span:
            timeline.settle()
            self._charge()
            label = self._loop.labels.get("marker", WAIT)
            timeline.row.add(Span(label, span.start, own=self._total, end=timeline.since))
        timeline.leave(span)
