"""Forward, backward and optimizer time, from hooks on the model and the optimizer themselves."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...faults import Faults
from ...record.labels import PHASE
from ...record.timeline import OPEN, Span, Timeline
from .patching import keep_out_of_copies, patch_method, require, timed
from .workload import Workload

_FORWARD, _BACKWARD, _OPTIMIZER = PHASE["forward"], PHASE["backward"], PHASE["optimizer"]
_PARTS_PER_CONTAINER, _MOST_PARTS = 16, 64
_after_backward = torch.autograd.Variable._execution_engine.queue_callback


def check_model_and_optimizer(model: Any, optimizer: Any) -> None:
    """Raises ValueError if either is given and can take no hooks."""
    if model is not None and not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError(
            "a TorchScript module takes no hooks; put `forward` and `backward` markers around it"
        )
    if optimizer is not None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ValueError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
        require(unwrapped(optimizer), "_optimizer_step_pre_hooks")


def unwrapped(optimizer: Any) -> Any:
    """Returns the real optimizer. Accelerate and others skip Optimizer's constructor and keep it inside."""
    while "_optimizer_step_pre_hooks" not in vars(optimizer) and "optimizer" in vars(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


class ModelHooks:
    """Times the models and optimizers that it is given, and counts their backward passes and updates."""

    def __init__(self, timeline: Timeline | None = None, faults: Faults | None = None) -> None:
        self._timeline, self._faults = timeline or Timeline(), faults or Faults()
        self.models: list[weakref.ref[Any]] = []
        self.optimizers: list[weakref.ref[Any]] = []
        self.backwards = self._updates = 0
        self._is_training = False
        self._open: list[Span | None] = []
        self._backward: Span | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelHooks, ()  # a model with a __deepcopy__ of its own gets hooks that do nothing

    def add(self, stack: ExitStack, model: Any, optimizer: Any) -> None:
        """Hooks into a model, an optimizer or both, until the stack closes."""
        if model is not None:
            stack.enter_context(model.register_forward_pre_hook(self._forward_starts, prepend=True))
            stack.enter_context(model.register_forward_hook(self._forward_ends, always_call=True))
            keep_out_of_copies(stack, model, _remove_our_hooks)
            _keep_weakly(stack, self.models, model)
        if optimizer is not None:
            optimizer = unwrapped(optimizer)
            stack.enter_context(optimizer.register_step_pre_hook(self._update_starts))
            stack.enter_context(optimizer.register_step_post_hook(self._update_ends))
            patch_method(stack, optimizer, "zero_grad", self._zero_grad)
            _keep_weakly(stack, self.optimizers, optimizer)

    def workload(self) -> Workload:
        return Workload(next(_alive(self.models), None), next(_alive(self.optimizers), None))

    def count_updates(self) -> int:
        """Returns a number that changes when an optimizer steps.

        A compiled step runs no hook. So until one has run, this counts the in-place changes of the weights.
        """
        if self._updates:
            return -self._updates
        groups = (group for optimizer in _alive(self.optimizers) for group in optimizer.param_groups)
        return sum(
            weights._version for group in groups for weights in group["params"] if weights.requires_grad
        )

    def _forward_starts(self, model: Any, inputs: Any) -> None:
        if not is_dynamo_compiling() and (timeline := self._timeline).thread == get_ident():
            # What a callback does with the model is that callback's time.
            label = timeline.top.label
            is_claimed = label is _FORWARD or label.kind == "callback"
            self._open.append(None if is_claimed else timeline.enter(_FORWARD))

    def _forward_ends(self, model: Any, inputs: Any, output: Any) -> None:
        if is_dynamo_compiling() or self._timeline.thread != get_ident():
            return
        if self._open and (span := self._open.pop()):
            self._timeline.leave(span)
            self._is_training = model.training
            try:
                for tensor in _outputs(output):
                    base = tensor if tensor._base is None else tensor._base  # a view may lose its own node
                    if (node := base.grad_fn) is not None:
                        node.register_prehook(self._backward_starts)
            except Exception as error:
                self._faults.failed("timing the backward pass", error)

    def _backward_starts(self, gradients: Any) -> None:
        """On a GPU this runs on autograd's thread, while the training thread waits in `backward()`."""
        if is_dynamo_compiling() or (timeline := self._timeline).thread is None:
            return
        if (self._backward is None or self._backward.end != OPEN) and timeline.top.label.kind != "callback":
            if self._is_training:
                self.backwards += 1
            self._backward = timeline.enter(_BACKWARD)
            _after_backward(self._queue_last)

    def _queue_last(self) -> None:
        _after_backward(self._backward_ends)  # behind the callback in which DDP waits for its all-reduce

    def _backward_ends(self) -> None:
        if self._backward is not None:
            self._timeline.leave(self._backward)

    def _update_starts(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and (timeline := self._timeline).thread == get_ident():
            self._open.append(None if timeline.top.label.kind == "callback" else timeline.enter(_OPTIMIZER))

    def _update_ends(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and self._timeline.thread == get_ident():
            self._updates += 1
            if self._open and (span := self._open.pop()):
                self._timeline.leave(span)

    def _zero_grad(self, zero_grad: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return zero_grad(*args, **kwargs)
        return timed(self._timeline, _OPTIMIZER, zero_grad, *args, **kwargs)


def _keep_weakly(stack: ExitStack, references: list[weakref.ref[Any]], value: Any) -> None:
    references.append(reference := weakref.ref(value))
    stack.callback(references.remove, reference)


def _alive(references: list[weakref.ref[Any]]) -> Iterator[Any]:
    return (value for reference in references if (value := reference()) is not None)


def _outputs(output: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors that need a gradient, in containers and in objects such as a Distribution."""
    pending = [output] if torch.is_grad_enabled() else []
    for value in islice(pending, _MOST_PARTS):  # breadth first, as the list grows
        parts: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                yield value
        elif isinstance(value, Mapping):
            parts = value.values()
        elif isinstance(value, list | tuple):
            parts = value
        elif dataclasses.is_dataclass(value):
            parts = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        elif not callable(value):
            parts = getattr(value, "__dict__", {}).values()
        pending += islice(parts, _PARTS_PER_CONTAINER)


def _remove_our_hooks(state: dict[str, Any]) -> None:
    """Cleans a model's state, so that it loads where this package is not installed."""
    hooks = {**state.get("_forward_pre_hooks", {}), **state.get("_forward_hooks", {})}
    ours = [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), ModelHooks)]
    for table in state.keys() & {"_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called"}:
        state[table] = copy.copy(state[table])
        for key in ours:
            state[table].pop(key, None)
