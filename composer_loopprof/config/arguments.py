"""Checking a block's keys and values against the signature that it will be passed to."""

import inspect
import os
import reprlib
import types
import typing
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import EnumMeta
from typing import Any

from ..text import suggestion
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
    """Refuses unknown keys and values of the wrong type. Keys in `also` are left for the caller to check."""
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
        if is_set and (expected := _mismatch(block[key], parameter.annotation)):
            raise wrong_value(document, joined(path, key), expected, block[key])


def parameters_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # A generic class's own signature can be that of __new__, which takes anything.
    if inspect.isclass(target) and inspect.isfunction(target.__init__):
        target = types.MethodType(target.__init__, target)
    try:
        return dict(inspect.signature(target, eval_str=True).parameters)
    except Exception:  # an annotation may name what was imported only for type checkers
        return dict(inspect.signature(target).parameters)


def wrong_value(document: Document, path: str, expected: str, value: Any) -> ValueError:
    hint = _hint(value, expected)
    return document.error(path, f"expected {expected}, not {reprlib.repr(value)}{hint and f'; {hint}'}")


def _mismatch(value: Any, annotation: Any) -> str:
    """Says what was expected, if the value surely does not fit. In any doubt the target is left to judge."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    if type(value) not in _SCALARS and annotation is not bool:  # any list or block would pass for true
        return ""
    if type(value) in kinds or (type(value) is int and float in kinds):
        return ""
    if any(_may_take_scalars(typing.get_origin(kind) or kind) for kind in kinds if kind not in _SCALARS):
        return ""
    expected = " or ".join(_SCALARS[kind] for kind in kinds if kind in _SCALARS)
    return "" if expected == "null" else expected


def _may_take_scalars(kind: Any) -> bool:
    """True for Literal, Enum, Sequence or Number, say, and false for Tensor or a path."""
    is_class = isinstance(kind, type) and kind not in (object, Any)
    return kind is not os.PathLike and (not is_class or isinstance(kind, ABCMeta | EnumMeta))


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
