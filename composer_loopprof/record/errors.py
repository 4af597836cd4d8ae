"""Describing the exception that ended a job. Its message is left out, since that may hold a secret."""

from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

from msgspec import to_builtins

from ..calls import Exit, calls_left_by, cause_of
from ..faults import ignoring
from ..text import storable
from .memory.failures import failed_allocation, share_of_layers_run
from .sampling.frames import StackReader


class LoopLeft(Exception):
    """Stands for an exception that left a loop, and that Python does not show to the loop's iterator."""


def describe(error: BaseException, model: Any = None) -> dict[str, Any]:
    """Gives an exception's type, the user's deepest line and the model's deepest module, where known.

    For a lack of memory it also gives the figures, under `memory`.
    """
    if isinstance(error := cause_of(error), LoopLeft):
        return {}
    lines = [frame for frame in StackReader().frames(calls_left_by(error)) if not frame.package]
    where = (
        {"file": lines[-1].file, "line": lines[-1].line, "function": lines[-1].function} if lines else None
    )
    kind = error.type_name if isinstance(error, Exit) else type(error).__name__
    modules = list(_modules_in([frame for frame, _ in walk_tb(error.__traceback__)], model))
    described: dict[str, Any] = {
        "type": storable(kind),
        "where": where,
        "module": modules[-1] if modules else None,
    }
    if failure := failed_allocation(error):
        with ignoring(AttributeError):  # a name that was masked
            failure.progress = share_of_layers_run(model, modules[-1]) if modules else None
        described["memory"] = to_builtins(failure)
    return described


def is_raised_in(error: BaseException, model: Any) -> bool:
    """Tells whether an exception has come out of a model's `forward`."""
    return bool(list(_modules_in([frame for frame, _ in walk_tb(error.__traceback__)], model)))


def _modules_in(frames: list[FrameType], model: Any) -> Iterator[str]:
    if hasattr(model, "named_modules"):
        names = {id(module): name for name, module in model.named_modules()}
        for frame in frames:
            if frame.f_code.co_name == "forward" and id(module := frame.f_locals.get("self")) in names:
                yield storable(names[id(module)])
