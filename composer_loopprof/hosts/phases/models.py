"""What each of the job's modules is: a model, a loss, a metric, or a part of a larger model."""

import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ...calls import stack_from
from ...record.labels import PHASE, SpanLabel
from .call_frames import self_of

# Torch's own way to a module's forward, and what builds a model and does not run it.
_NO_METHODS = ("__", "_call_impl", "_wrapped_call_impl")
_MOST_KNOWN = 1_000
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class Model:
    """A module that the script calls, or a compiled function, for which `module` gives None."""

    module: Any = lambda: None
    # The number of weights that need a gradient.
    size: int = 0
    # Whether an optimizer has its weights, or a backward pass has followed a call that needed gradients.
    is_trained: bool = False
    # Whether a training step has called it, as one calls a frozen teacher.
    is_in_training: bool = False
    # Whether it is a compiled function that only runs an optimizer.
    is_an_update: bool = False

    @property
    def is_in_eval_mode(self) -> bool:
        module = self.module()
        return not (torch.is_grad_enabled() if module is None else module.training)


class Models:
    """The models and optimizers of the process. It keeps none of them alive."""

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Any]] = []
        self._known: dict[int, Model] = {}

    def add_optimizer(self, optimizer: Any) -> None:
        if hasattr(optimizer, "param_groups") and optimizer not in self.optimizers():
            self._optimizers = [weakref.ref(known) for known in (*self.optimizers(), optimizer)]

    def replace_optimizer(self, inner: Any, by: Any) -> None:
        """Notes that one optimizer steps another, whose update is then none of the script's."""
        if inner is not by and inner in self.optimizers():
            self._optimizers = [known for known in self._optimizers if known() is not inner]
            self.add_optimizer(by)

    def optimizers(self) -> list[Any]:
        return [optimizer for known in self._optimizers if (optimizer := known()) is not None]

    def weights_version(self) -> list[int]:
        """Returns a number for each optimizer, which changes with each of its updates."""
        return [sum(part._version for part in _few_tensors_of(one)) for one in self.optimizers()]

    def get(self, module: nn.Module) -> Model | None:
        model = self._known.get(id(module))
        return model if model and model.module() is module else None

    def of(self, module: nn.Module) -> Model:
        """Returns the module's entry, and adds one if it has none."""
        if model := self.get(module):
            return model
        if len(self._known) >= _MOST_KNOWN:
            self._known = {key: model for key, model in self._known.items() if model.module() is not None}
        weights = (part for part in module.parameters() if part.requires_grad)
        # DeepSpeed's ZeRO 3 leaves the weights empty between their uses.
        size = sum(getattr(part, "ds_numel", part.numel()) for part in weights if not is_lazy(part))
        self._known[id(module)] = model = Model(weakref.ref(module), size, self.is_optimized(module))
        return model

    def is_optimized(self, module: nn.Module) -> bool:
        """Tells whether an optimizer has some of the module's weights."""
        weights = {id(part) for part in module.parameters() if part.requires_grad}
        groups = (group for optimizer in self.optimizers() for group in optimizer.param_groups)
        return not weights.isdisjoint(id(part) for group in groups for part in group["params"])

    def trained(self) -> list[Model]:
        return [model for model in self._known.values() if model.is_trained and model.module() is not None]

    def modules(self) -> list[nn.Module]:
        return [module for model in list(self._known.values()) if (module := model.module()) is not None]

    def largest(self) -> nn.Module | None:
        """Returns the largest model that is trained, or else the largest."""
        alive = [model for model in list(self._known.values()) if model.module() is not None]
        return max(alive, key=lambda model: (model.is_trained, model.size), default=Model()).module()


def _few_tensors_of(optimizer: Any) -> Iterator[torch.Tensor]:
    """Yields each group's first and last weights, and their state, in which alone a fused update shows."""
    for group in optimizer.param_groups:
        for weights in group["params"][:2] + group["params"][-2:]:
            state = getattr(optimizer, "state", {}).get(weights, {})
            yield from (part for part in (weights, *state.values()) if isinstance(part, torch.Tensor))


def phase_of(module: nn.Module) -> SpanLabel | None:
    """Returns the phase of a module's call; None for one that is no part of a step, such as a transform."""
    if type(module).__module__.startswith("torchmetrics."):
        return PHASE["metrics"]
    if isinstance(module, nn.modules.loss._Loss):
        return PHASE["loss"]
    if next(module.parameters(), None) is not None:
        return PHASE["forward"]
    is_loss = any(word in type(module).__name__ for word in ("Loss", "Criterion", "CrossEntropy"))
    return PHASE["loss"] if is_loss else None


class Method(NamedTuple):
    """A running method of a model, such as `generate`, which torch's hooks do not see."""

    owner: nn.Module
    frame: FrameType


class Methods:
    """Finds the methods that stand for a model's forward pass."""

    def __init__(self) -> None:
        self._others: dict[int, CodeType] = {}  # by id, and held so that the id stays theirs

    def around(self, module: nn.Module, frame: FrameType) -> list[Method]:
        """Returns the running methods of the module and of those that contain it, innermost first."""
        methods = []
        for caller in stack_from(frame):
            if id(code := caller.f_code) in self._others:
                continue
            is_method = code.co_varnames[:1] == ("self",) and not code.co_name.startswith(_NO_METHODS)
            owner = self_of(caller) if is_method and not code.co_flags & _RESUMABLE else None
            if not isinstance(owner, nn.Module):
                self.exclude(code)
            elif any(part is module for part in owner.modules()):
                methods.append(Method(owner, caller))
        return methods

    def exclude(self, code: CodeType) -> None:
        """Notes that a function is no forward pass, as `fit` is none."""
        if len(self._others) >= _MOST_KNOWN:
            self._others.clear()
        self._others[id(code)] = code


def unwrapped(optimizer: Any) -> Any:
    """Returns the real optimizer. Accelerate and others skip Optimizer's constructor and keep it inside."""
    attributes = getattr(optimizer, "__dict__", {})
    is_wrapper = "optimizer" in attributes and "_optimizer_step_pre_hooks" not in attributes
    return unwrapped(optimizer.optimizer) if is_wrapper else optimizer


def is_optimizer(candidate: Any) -> bool:
    """Tells whether it is an optimizer of torch's, or a wrapper that steps one, as DeepSpeed's do."""
    if isinstance(candidate, torch.optim.Optimizer):
        return True
    is_wrapper = isinstance(unwrapped(candidate), torch.optim.Optimizer) and hasattr(candidate, "zero_grad")
    return is_wrapper and not isinstance(candidate, nn.Module)


def wrappers_around(frame: FrameType) -> set[type]:
    """Returns the optimizer classes whose `step` is running, as Opacus's is around a real optimizer's.

    Those of the script itself are left out: cloudpickle copies such a class with all that we put on it.
    """
    wrappers = set()
    for caller in stack_from(frame):
        owner = self_of(caller) if caller.f_code.co_name == "step" else None
        for kind in type(owner).__mro__ if isinstance(owner, torch.optim.Optimizer) else ():
            step = vars(kind).get("step")
            is_importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
            if is_importable and inspect.isfunction(step) and inspect.unwrap(step).__code__ is caller.f_code:
                wrappers.add(kind)
    return wrappers
