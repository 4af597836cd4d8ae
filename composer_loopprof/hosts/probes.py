"""Forward, backward and optimizer time, from hooks on the model and the optimizer themselves."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..faults import Faults
from ..record.accounts import PHASE
from ..record.timeline import OPEN, Span, Timeline
from .seams import require, shadow, timed

_FORWARD, _BACKWARD, _OPTIMIZER = PHASE["forward"], PHASE["backward"], PHASE["optimizer"]
_PARTS_PER_CONTAINER, _MOST_PARTS = 16, 64
_after_backward = torch.autograd.Variable._execution_engine.queue_callback


def check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError(
            "a TorchScript module takes no hooks; put `forward` and `backward` markers around it"
        )


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ValueError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    require(_unwrapped(optimizer), "_optimizer_step_pre_hooks")


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate and others subclass Optimizer, skip its constructor and keep the real one inside."""
    while "_optimizer_step_pre_hooks" not in vars(optimizer) and "optimizer" in vars(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


class Probes:
    def __init__(self, timeline: Timeline | None = None, faults: Faults | None = None) -> None:
        self._timeline, self._faults = timeline or Timeline(), faults or Faults()
        self.models = self.optimizers = 0
        # Counts of what has run. A loop compares them to tell whether gradients are accumulating.
        self.backwards = self.updates = 0
        self._is_training = False
        self._open: list[Span | None] = []
        self._backward: Span | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Probes, ()  # a model with a __deepcopy__ of its own gets hooks that do nothing

    def hook(self, stack: ExitStack, model: Any, optimizer: Any) -> None:
        """Either may be None."""
        if model is not None:
            stack.enter_context(model.register_forward_pre_hook(self._forward_starts, prepend=True))
            stack.enter_context(model.register_forward_hook(self._forward_ends, always_call=True))
            shadow(stack, model, "__getstate__", _state_without_probes)
        if optimizer is not None:
            optimizer = _unwrapped(optimizer)
            stack.enter_context(optimizer.register_step_pre_hook(self._update_starts))
            stack.enter_context(optimizer.register_step_post_hook(self._update_ends))
            shadow(stack, optimizer, "zero_grad", self._zero_grad)
        self._count(model is not None, optimizer is not None)
        stack.callback(self._count, -(model is not None), -(optimizer is not None))

    def _count(self, models: int, optimizers: int) -> None:
        self.models += models
        self.optimizers += optimizers

    def _forward_starts(self, model: Any, inputs: Any) -> None:
        if not is_dynamo_compiling() and (timeline := self._timeline).thread == get_ident():
            # What a callback does with the model is that callback's time.
            account = timeline.top.account
            is_claimed = account is _FORWARD or account.kind == "callback"
            self._open.append(None if is_claimed else timeline.enter(_FORWARD))

    def _forward_ends(self, model: Any, inputs: Any, output: Any) -> None:
        if is_dynamo_compiling() or self._timeline.thread != get_ident():
            return
        if self._open and (span := self._open.pop()):
            self._timeline.leave(span)
            self._is_training = model.training
            try:
                for tensor in (output,) if type(output) is torch.Tensor else _outputs(output):
                    # A view that is later changed in place loses its own node.
                    if (node := (tensor if tensor._base is None else tensor._base).grad_fn) is not None:
                        node.register_prehook(self._backward_starts)
            except Exception as error:
                self._faults.failed("timing the backward pass", error)

    def _backward_starts(self, gradients: Any) -> None:
        """On a GPU this runs on autograd's thread, while the training thread waits in `backward()`."""
        if is_dynamo_compiling() or (timeline := self._timeline).thread is None:
            return
        if (self._backward is None or self._backward.end != OPEN) and timeline.top.account.kind != "callback":
            self.backwards += self._is_training
            self._backward = timeline.enter(_BACKWARD)
            _after_backward(self._queue_last)

    def _queue_last(self) -> None:
        _after_backward(self._backward_ends)  # behind the callback in which DDP waits for its all-reduce

    def _backward_ends(self) -> None:
        if self._backward is not None:
            self._timeline.leave(self._backward)

    def _update_starts(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and (timeline := self._timeline).thread == get_ident():
            self._open.append(None if timeline.top.account.kind == "callback" else timeline.enter(_OPTIMIZER))

    def _update_ends(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and self._timeline.thread == get_ident():
            self.updates += 1
            if self._open and (span := self._open.pop()):
                self._timeline.leave(span)

    def _zero_grad(self, zero_grad: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return zero_grad(*args, **kwargs)
        return timed(self._timeline, _OPTIMIZER, zero_grad, *args, **kwargs)


def _outputs(output: Any) -> Iterator[torch.Tensor]:
    """The tensors that need a gradient, in containers and in objects such as a Distribution."""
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


def _state_without_probes(get_state: Callable[[], Any]) -> Any:
    """A saved or copied model holds nothing of ours, so it loads where this package is not installed."""
    state = get_state()
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if name != "__getstate__"}
    hooks = {**state.get("_forward_pre_hooks", {}), **state.get("_forward_hooks", {})}
    ours = [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), Probes)]
    for table in state.keys() & {"_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called"}:
        state[table] = copy.copy(state[table])
        for key in ours:
            state[table].pop(key, None)
    return state
