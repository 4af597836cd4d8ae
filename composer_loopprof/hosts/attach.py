"""Choosing the adapter for a host."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from ..record.recorder import Recorder
from .probes import check_model, check_optimizer
from .seams import Handle, require
from .trainers import DESCRIBED, adapter_of


def attach(
    recorder: Recorder, profiler: Any, host: Any, stream: str | None, model: Any, optimizer: Any
) -> Handle:
    if stream is not None and (not isinstance(stream, str) or not stream):
        raise ValueError(f"stream must be a name, not {stream!r}")
    adapter, driver = adapter_of(host), profiler._plain_loop.driver
    if adapter is None:
        model, optimizer = _parts_of_a_plain_loop(host, stream, model, optimizer)
    if model is not None:
        check_model(model)
    if optimizer is not None:
        check_optimizer(optimizer)
    with ExitStack() as undo_if_refused:
        stack = undo_if_refused.enter_context(ExitStack())
        if adapter is None:
            driver.probes.hook(stack, model, optimizer)
        elif adapter == "composer":
            if any(argument is not None for argument in (stream, model, optimizer)):
                raise ValueError("Composer knows its own streams, model and optimizer; leave these out")
            _join_composer(stack, recorder, profiler, host)
        else:
            module = import_module(f".{adapter}", __package__)
            module.ADAPTER(driver, host, stream, model, optimizer).attach(stack)
        undo_if_refused.pop_all()
    return Handle(stack)


def _parts_of_a_plain_loop(host: Any, stream: str | None, model: Any, optimizer: Any) -> tuple[Any, Any]:
    if isinstance(host, torch.nn.Module) and model is None:
        model = host
    elif isinstance(host, torch.optim.Optimizer) and optimizer is None:
        optimizer = host
    elif isinstance(host, torch.nn.Module | torch.optim.Optimizer):
        raise ValueError("attach takes one model and one optimizer; call it again for another")
    else:
        kind = f"the class {host.__name__}" if isinstance(host, type) else f"this {type(host).__name__}"
        raise ValueError(
            f"cannot attach to {kind}: it must be {DESCRIBED}, or the model or optimizer of a plain loop"
        )
    if stream is not None:
        raise ValueError("a plain loop names its streams in profiler.iterate(loader, stream=...)")
    return model, optimizer


def _join_composer(stack: ExitStack, recorder: Recorder, profiler: Any, trainer: Any) -> None:
    """What `Trainer(profiler=...)` does, after the fact."""
    from .composer import Binding

    require(trainer, "state.profiler")
    if trainer.state.profiler is not None:
        raise ValueError("this Trainer has a profiler already; give it one only, as Trainer(profiler=...)")
    if profiler.remote_filenames:
        raise ValueError("to upload traces through Composer, pass the profiler as Trainer(profiler=...)")
    binding = profiler._composer = Binding(recorder, trainer, profiler._engine_markers)
    trainer.state.profiler, profiler.state = profiler, trainer.state
    binding.set_up_handlers()  # up to the loading of a checkpoint,
    binding.set_up_handlers()  # and after it

    def leave() -> None:
        binding._close_handlers()
        trainer.__class__, trainer.state.profiler = binding.plain_class, None
        del trainer._loopprof
        if profiler._composer is binding:
            profiler._composer = profiler.state = None

    stack.callback(leave)
