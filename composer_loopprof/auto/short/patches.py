"""Changing a library's function for the rest of a short run, as soon as the job imports that library."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...imports import after_import
from ...stand_ins import stand_in_for


class StandIn:
    """Calls `replacement(original, ...)`. Like a built-in function, it is no method in a class."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._call = functools.partial(replacement, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` calls `replacement(original, ...)`."""
    original = getattr(owner, name)
    declared = inspect.getattr_static(owner, name, None)
    is_static = isinstance(declared, staticmethod | classmethod) or not isinstance(owner, type)

    @stand_in_for(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    stand_in = StandIn(original, replacement) if is_static else method
    if isinstance(owner, ModuleType):
        stand_in.__module__ = owner.__name__  # where pickle looks for it
    setattr(owner, name, stand_in)


def wrap_on_import(target: str, replacement: Callable[..., Any]) -> None:
    """Wraps a function such as "torch:optim.Adam.__init__", if the library's version has it."""
    module, _, attributes = target.partition(":")
    *path, name = attributes.split(".")

    def imported(owner: Any) -> None:
        for attribute in path:
            owner = getattr(owner, attribute, None)
        if owner is None or (original := getattr(owner, name, None)) is None:
            return
        wrap(owner, name, replacement)
        for other, part in list(sys.modules.items()) if not path else ():  # it may have several names
            if other.startswith(f"{module}.") and vars(part).get(name) is original:
                setattr(part, name, getattr(owner, name))

    after_import([module], imported)


def forcing(**forced: Any) -> Callable[..., Any]:
    """Returns a replacement that passes these arguments, whatever the caller gave for them."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(original)
        names = list(signature.parameters)[: len(args)]
        takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
        given = [forced.get(name, value) for name, value in zip(names, args, strict=False)]
        others = [name for name in forced.keys() - names if takes_any or name in signature.parameters]
        return original(*given, *args[len(given) :], **kwargs | {name: forced[name] for name in others})

    return call
