"""Blocks with a `_target_`: the name of something to import and call with the block's other keys."""

import functools
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..text import suggestion
from .arguments import check_flags, check_keys, joined, wrong_value
from .document import Document

_SPECIAL_KEYS = ("_target_", "_args_", "_partial_")


def check_targets(document: Document, path: str, node: Any) -> None:
    """Imports every target under `node` and checks its keys, but calls none."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    if "_target_" in node:
        _check_block(document, path, node)
    for key, value in node.items():
        check_targets(document, joined(path, key), value)


def build(document: Document, path: str, node: Any, *first: Any) -> Any:
    """Calls every target under `node`, inner ones first. `first` goes before the outermost's arguments."""
    if isinstance(node, list):
        return [build(document, joined(path, index), item) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    values = {key: build(document, joined(path, key), value) for key, value in node.items()}
    if "_target_" not in node:
        return values
    target, args = resolve_name(values.pop("_target_")), (*first, *values.pop("_args_", ()))
    if values.pop("_partial_", False):
        return functools.partial(target, *args, **values)
    return call(document, path, target, *args, **values)


def call(document: Document, path: str, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a target, and reports what it raises as an error at `path`."""
    try:
        return target(*args, **kwargs)
    except Exception as error:  # libraries refuse a bad value with anything, asserts included
        inside = traceback.extract_tb(error.__traceback__)[1:]
        place = f" at {Path(inside[-1].filename).name}:{inside[-1].lineno}" if inside else ""
        name, said = getattr(target, "__name__", "it"), " ".join(str(error).split())
        raise document.error(path, f"{name} raised {type(error).__name__}{place}: {said}") from error


def _check_block(document: Document, path: str, block: dict[str, Any]) -> None:
    for key, kind, expected in (
        ("_target_", str, "a dotted name"),
        ("_args_", list, "a list"),
        ("_partial_", bool, "true or false"),
    ):
        if key in block and not isinstance(block[key], kind):
            raise wrong_value(document, joined(path, key), expected, block[key])
    try:
        target = _resolve(block["_target_"])
    except (ImportError, SyntaxError, ValueError) as error:
        problem = f"cannot import {block['_target_']}: {error}"
        raise document.error(joined(path, "_target_"), problem) from None
    if not callable(target):
        raise wrong_value(document, joined(path, "_target_"), "a class or a function", block["_target_"])
    check_keys(document, path, block, target, also=_SPECIAL_KEYS)
    check_flags(document, path, block, target)


def _resolve(name: str) -> Any:
    try:
        return resolve_name(name)
    except AttributeError as error:
        owner: Any = error.obj
        missing = error.name or name
    if hasattr(owner, "__path__") and find_spec(submodule := f"{owner.__name__}.{missing}"):
        import_module(submodule)  # resolve_name hides why a submodule failed to import
    public = [member for member in dir(owner) if not member.startswith("_")]
    in_another_case = [member for member in public if member.lower() == missing.lower()]  # AdamW, not Adam
    raise ImportError(f"there is no `{missing}`; {suggestion(missing, in_another_case or public)}")
