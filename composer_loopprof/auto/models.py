"""What a script's modules are to it: a model, a loss, a metric, or a part of a larger model."""

import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..record.labels import PHASE, SpanLabel

# Torch's own way to a module's forward, and what builds a model and does not run it.
_NO_METHODS = ("__", "_call_impl", "_wrapped_call_impl")
_MOST_KNOWN = 1_000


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
        """Returns a number for each optimizer, which changes when it updates the first or last weights."""
        return [
            sum(weights._version for group in optimizer.param_groups for weights in _ends(group["params"]))
            for optimizer in self.optimizers()
        ]

    def get(self, module: nn.Module) -> Model | None:
        model = self._known.get(id(module))
        return model if model and model.module() is module else None

    def add(self, module: nn.Module) -> Model:
        if len(self._known) >= _MOST_KNOWN:
            self._known = {key: model for key, model in self._known.items() if model.module() is not None}
        weights = [part for part in module.parameters() if part.requires_grad]
        size = sum(part.numel() for part in weights if not nn.parameter.is_lazy(part))
        groups = (group for optimizer in self.optimizers() for group in optimizer.param_groups)
        is_optimized = not set(map(id, weights)).isdisjoint(
            id(p) for group in groups for p in group["params"]
        )
        self._known[id(module)] = model = Model(weakref.ref(module), size, is_optimized)
        return model

    def trained(self) -> list[Model]:
        return [model for model in self._known.values() if model.is_trained and model.module() is not None]

    def largest(self) -> nn.Module | None:
        """Returns the largest model that is trained, or else the largest."""
        alive = [model for model in list(self._known.values()) if model.module() is not None]
        return max(alive, key=lambda model: (model.is_trained, model.size), default=Model()).module()


def _ends(weights: list[Any]) -> list[Any]:
    return weights[:2] + weights[-2:]


def phase_of(module: nn.Module) -> SpanLabel | None:
    """Returns the phase of a module's call; None for one that is no part of a step, such as a transform."""
    if type(module).__module__.startswith("torchmetrics."):
        return PHASE["metrics"]
    if isinstance(module, nn.modules.loss._Loss):
        return PHASE["loss"]
    if isinstance(module, nn.TransformerEncoderLayer):  # with a hook, it leaves its fast path
        return None
    if next(module.parameters(), None) is not None:
        return PHASE["forward"]
    is_loss = any(word in type(module).__name__ for word in ("Loss", "Criterion", "CrossEntropy"))
    return PHASE["loss"] if is_loss else None


@dataclass(frozen=True)
class Method:
    """A running method of a model, such as `generate`, which torch's hooks do not see."""

    owner: nn.Module
    defined_in: type
    name: str
    frame: FrameType


def methods_around(module: nn.Module, frame: FrameType | None) -> Iterator[Method]:
    """Yields the running methods of the module and of those that contain it, innermost first."""
    for caller in stack_from(frame):
        code = caller.f_code
        if code.co_varnames[:1] != ("self",) or code.co_name.startswith(_NO_METHODS):
            continue
        kinds = _subclasses_defining(code)
        owner = caller.f_locals.get("self") if kinds else None
        if isinstance(owner, nn.Module) and any(part is module for part in owner.modules()):
            yield from (
                Method(owner, kind, code.co_name, caller) for kind in kinds if isinstance(owner, kind)
            )


def wrappers_around(frame: FrameType) -> set[type]:
    """Returns the optimizer classes whose `step` is running, as Opacus's is around a real optimizer's."""
    codes = (caller.f_code for caller in stack_from(frame) if caller.f_code.co_name == "step")
    return {kind for code in codes for kind in _subclasses_defining(code, torch.optim.Optimizer)}


def _subclasses_defining(code: Any, root: type = nn.Module) -> list[type]:
    """Finds the classes whose method has this code. A frame's locals are not read until one is found,
    since reading them keeps their values alive."""
    found, pending, seen = [], [root], set()
    while pending:
        kind = pending.pop()
        if kind not in seen:
            seen.add(kind)
            pending += type.__subclasses__(kind)
            for base in kind.__mro__:  # `generate` comes from a mixin
                method = vars(base).get(code.co_name)
                if inspect.isfunction(method) and getattr(inspect.unwrap(method), "__code__", None) is code:
                    found.append(base)
    return list(dict.fromkeys(found))


def stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
