"""The models and optimizers that were given to `attach`. While there are any, a call's phases are timed."""

import weakref
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch

from ...faults import Faults
from ...record.labels import OTHER, PHASE, SpanLabel, SpanLabels
from ...record.timeline import Timeline
from ..base.workload import Workload
from .loop import Loop
from .models import Models, is_optimizer, unwrapped
from .updates import OPTIMIZER
from .watcher import BACKWARD, PhaseWatcher


def check_model_and_optimizer(model: Any, optimizer: Any) -> None:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if optimizer is not None and not is_optimizer(optimizer):
        raise ValueError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")


class Attached(Loop):
    """A Profiler has one. It counts backward passes and updates, and keeps nothing of the job's alive."""

    def __init__(self, timeline: Timeline, labels: SpanLabels, faults: Faults) -> None:
        self.timeline, self.labels, self.faults = timeline, labels, faults
        self.backwards = self._updates = 0
        self._references: list[weakref.ref[Any]] = []
        self._known = Models()
        self._watcher: PhaseWatcher[Loop] | None = None

    @property
    def models(self) -> list[Any]:
        return [part for known in self._references if isinstance(part := known(), torch.nn.Module)]

    @property
    def optimizers(self) -> list[Any]:
        return [part for known in self._references if isinstance(part := known(), torch.optim.Optimizer)]

    def add(self, stack: ExitStack, model: Any, optimizer: Any) -> None:
        """Attaches a model, an optimizer or both, until the stack closes."""
        if parts := [part for part in (model, unwrapped(optimizer)) if part is not None]:
            stack.callback(self.refresh)
            for reference in map(weakref.ref, parts):
                self._references.append(reference)
                stack.callback(self._references.remove, reference)
            self.refresh()

    def refresh(self) -> None:
        """Starts or stops watching torch. Call it when a recording has begun or ended."""
        if self.timeline.thread not in (None, get_ident()):
            return
        if self._watcher:
            self._watcher.leave_model()
            self._watcher.close()
        self._watcher, self._known = None, Models()
        if self.is_recording and self._references:
            with self.faults.guard("timing the model and the optimizer"):
                for optimizer in self.optimizers:
                    self._known.add_optimizer(optimizer)
                for model in self.models:
                    self._known.of(model)
                self._watcher = PhaseWatcher(get_ident(), self._known, self)
                self._watcher.start()

    def workload(self) -> Workload:
        models, optimizers = self.models, self.optimizers
        others = (*models[1:], *optimizers[1:])
        return Workload(next(iter(models), None), next(iter(optimizers), None), others=others)

    def update_count(self) -> object:
        """Returns a value that changes with each update. Until an optimizer steps, the weights tell."""
        return self._updates or self._known.weights_version()

    def step_begins(self) -> None:
        if self._watcher:
            self._watcher.leave_model()

    def is_timed(self, label: SpanLabel, module: Any = None) -> bool:
        around = self.timeline.top.label
        if around.kind == "callback":
            return False
        if label is OPTIMIZER:
            return bool(self.optimizers)
        if label is BACKWARD:
            return bool(self.models)
        # An optimizer may run the model in a closure. Any other phase is a marker's or a fetch's.
        if around.phase in (OTHER, OPTIMIZER.phase):
            return label is PHASE["checkpoint"] or bool(self.models)
        attached = set(map(id, self.models))
        return (
            around is not label and module is not None and not attached.isdisjoint(map(id, module.modules()))
        )

    def backward_starts(self) -> None:
        self.backwards += any(model.training for model in self.models)

    def update_ends(self, optimizer: Any) -> None:
        self._updates += 1
