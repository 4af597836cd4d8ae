"""Checking a block's keys and values against the signature that it will be passed to."""

import inspect
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..words import suggestion
from .document import Document

_SIMPLE = {bool: "true or false", int: "an integer", float: "a number", str: "text", type(None): "null"}


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def check_arguments(
    document: Document, path: str, block: Any, target: Callable[..., Any], also: Collection[str] = ()
) -> None:
    """Keys in `also` are allowed, and left for the caller to check."""
    if not isinstance(block, Mapping):
        raise document.error(path, f"expected indented `key: value` lines, not {block!r}")
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # a builtin
        return
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key, value in block.items():
        if key in also:
            continue
        if key not in parameters and not takes_any:
            raise document.error(joined(path, key), f"unknown key; {suggestion(key, {*parameters, *also})}")
        if key in parameters and (expected := _mismatch(value, _annotation(target, parameters[key]))):
            raise document.error(
                joined(path, key), f"expected {expected}, not {value!r}{_hint(value, expected)}"
            )


def _annotation(target: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        with suppress(Exception):  # it may name what was imported only for type checkers
            holder = types.SimpleNamespace(__annotations__={"value": annotation})
            return typing.get_type_hints(holder, vars(inspect.getmodule(target)))["value"]
    return annotation


def _mismatch(value: Any, annotation: Any) -> str | None:
    """What was expected, if the value does not fit. Only plain types are judged; objects are the target's to."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    expected = []
    for kind in kinds:
        if typing.get_origin(kind) is Sequence and (item := typing.get_args(kind)[0]) in _SIMPLE:
            if all(_fits(member, item) for member in (value if isinstance(value, list) else [value])):
                return None
            expected.append(f"a list in which each is {_SIMPLE[item]}")
        elif typing.get_origin(kind) is os.PathLike:
            if isinstance(value, os.PathLike):
                return None
        elif (
            kind not in tuple(_SIMPLE)
            or _fits(value, kind)
            or (isinstance(value, dict) and "_target_" in value)
        ):
            return None
        else:
            expected.append(_SIMPLE[kind])
    return " or ".join(expected)


def _fits(value: Any, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


def _hint(value: Any, expected: str) -> str:
    if isinstance(value, str) and value.endswith((",", ";")):
        return f"; remove the `{value[-1]}`"
    if expected.startswith("text") and value is not None:
        return "; put quotes around it"
    if isinstance(value, str) and (value.replace(".", "").isdigit() or value.lower() in ("true", "false")):
        return "; remove the quotes"
    return "; write null for none" if value == "None" else ""
