"""Checking a block's keys and values against the signature that it will be passed to."""

import inspect
import os
import reprlib
import types
import typing
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import EnumMeta
from typing import Any

from ..words import suggestion
from .document import Document

_SCALARS = {bool: "true or false", int: "an integer", float: "a number", str: "text", type(None): "null"}


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def check_keys(document: Document, path: str, keys: Iterable[Any], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise document.error(joined(path, key), f"unknown key; {suggestion(key, known)}")


def check_arguments(
    document: Document, path: str, block: Any, target: Callable[..., Any], also: Collection[str] = ()
) -> None:
    """Keys in `also` are allowed, and left for the caller to check."""
    if not isinstance(block, Mapping):
        raise wrong_value(document, path, "indented `key: value` lines", block)
    try:
        parameters = parameters_of(target)
    except ValueError:  # a builtin without a signature
        return
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_keys(document, path, block, {*parameters, *also})
    for key, parameter in parameters.items():
        is_set = key in block and key not in also and block[key] is not parameter.default
        if is_set and (expected := _mismatch(block[key], _annotation(target, parameter))):
            raise wrong_value(document, joined(path, key), expected, block[key])


def parameters_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # A generic class's own signature can be that of __new__, which takes anything.
    if inspect.isclass(target) and inspect.isfunction(target.__init__):
        target = types.MethodType(target.__init__, target)
    return dict(inspect.signature(target).parameters)


def wrong_value(document: Document, path: str, expected: str, value: Any) -> ValueError:
    hint = _hint(value, expected)
    return document.error(path, f"expected {expected}, not {reprlib.repr(value)}{hint and f'; {hint}'}")


def _annotation(target: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        with suppress(Exception):  # it may name what was imported only for type checkers
            holder = types.SimpleNamespace(__annotations__={"value": annotation})
            return typing.get_type_hints(holder, vars(inspect.getmodule(target)))["value"]
    return annotation


def _mismatch(value: Any, annotation: Any) -> str:
    """What was expected, if the value surely does not fit. In any doubt the target is left to judge."""
    if type(value) not in (*_SCALARS, list, dict) or (isinstance(value, dict) and "_target_" in value):
        return ""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    expected = []
    for kind in typing.get_args(annotation) if is_union else (annotation,):
        origin, items = typing.get_origin(kind), typing.get_args(kind)
        if origin is Sequence and items and _is_scalar(items[0]):
            if all(_fits(member, items[0]) for member in (value if isinstance(value, list) else [value])):
                return ""
            expected.append(f"a list in which each is {_SCALARS[items[0]]}")
        elif _is_scalar(kind):
            if _fits(value, kind):
                return ""
            expected.append(_SCALARS[kind])
        elif origin is not os.PathLike and (isinstance(value, list | dict) or not _is_object(kind)):
            return ""
    return "" if expected == ["null"] else " or ".join(expected)


def _is_scalar(kind: Any) -> bool:
    return isinstance(kind, type) and kind in _SCALARS


def _is_object(kind: Any) -> bool:
    """A class that no scalar is or stands for, such as Tensor."""
    return isinstance(kind, type) and not isinstance(kind, ABCMeta | EnumMeta) and kind not in (object, Any)


def _fits(value: Any, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


def _hint(value: Any, expected: str) -> str:
    if expected.startswith("text") and value is not None:
        return "put quotes around it"
    if not isinstance(value, str):
        return ""
    if value.endswith((",", ";")):
        return f"remove the `{value[-1]}`"
    if value.replace(".", "").isdigit() or value.lower() in ("true", "false"):
        return "remove the quotes"
    return "write null for none" if value.lower() == "none" else ""
