"""Checking a block's keys against the signature that it will be passed to."""

import inspect
import re
import reprlib
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..text import suggestion
from .document import Document

# An annotation may be an object or text.
_FLAG = re.compile(r"<class 'bool'>|bool( \| None)?|(typing\.)?Optional\[bool\]")


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def check_keys(
    document: Document,
    path: str,
    keys: Collection[Any],
    target: Callable[..., Any],
    also: Collection[str] = (),
) -> None:
    """Refuses a key that is neither a parameter of `target` nor in `also`."""
    parameters = parameters_of(target)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    known = {*parameters, *also}
    for key in keys:
        if key not in known:
            raise document.error(joined(path, key), f"unknown key; {suggestion(key, known)}")


def check_flags(document: Document, path: str, block: Mapping[str, Any], target: Callable[..., Any]) -> None:
    """Refuses text for a parameter that is true or false, since Python would take `flase` for true."""
    for key, parameter in parameters_of(target).items():
        if isinstance(block.get(key), str) and _FLAG.fullmatch(str(parameter.annotation)):
            raise wrong_value(document, joined(path, key), "true or false", block[key])


def parameters_of(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    # A generic class's own signature can be that of __new__, which takes anything.
    if inspect.isclass(target) and inspect.isfunction(target.__init__):
        target = types.MethodType(target.__init__, target)
    try:
        return inspect.signature(target).parameters
    except ValueError:  # a builtin without a signature, which may take anything
        return inspect.signature(lambda **_: None).parameters


def wrong_value(document: Document, path: str, expected: str, value: Any) -> ValueError:
    return document.error(path, f"expected {expected}, not {reprlib.repr(value)}")
