"""The `profiler:` block, in llm-foundry's shape. Reading it imports and runs nothing that it names."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from ..handlers import JSONTraceHandler
from ..schedule import Schedule, auto_schedule, cyclic_schedule
from .arguments import check_keys, joined, parameters_of, wrong_value
from .document import Document, from_mapping

T = TypeVar("T")

_HANDLER = "json_trace_handler"


def from_document(profiler: Callable[..., T], document: Document) -> T | None:
    """Builds a profiler from a document's `profiler:` block, or returns None if that is empty."""
    keys, settings = document.top_keys(), {*parameters_of(profiler), _HANDLER}
    if "profiler" not in keys:
        near = next(filter(_is_near_profiler, keys), None)
        advice = f"is `{near}` meant to be `profiler`?" if near else "the settings go indented under one"
        raise document.error("", f"there is no `profiler` key; {advice}")
    for key in document.added:
        if key != "profiler" and (_is_near_profiler(key) or key in settings):
            raise document.error(key, "this override would change nothing; start it with `profiler.`")
    if (block := document.value("profiler")) is not None:
        return _from_block(profiler, document, block)
    # Settings that have lost their indentation would turn profiling off without a word.
    # A job may have a `folder` of its own after `profiler: null`.
    following = next(iter(keys[keys.index("profiler") + 1 :]), None)
    if following in settings and (following != "folder" or "profiler" in document.blank):
        raise document.error(following, "is outside the empty `profiler:` block above it; indent it")
    return None


def from_config(profiler: Callable[..., T], mapping: Mapping[str, Any] | None) -> T | None:
    """Builds a profiler from a mapping that has a `profiler` key, or else is the block itself."""
    if mapping is None:
        return None
    document = from_mapping(mapping)
    if "profiler" in (keys := document.top_keys()):
        return from_document(profiler, document)
    check_keys(document, "profiler", keys, profiler, also=[_HANDLER])  # before any value is resolved
    return _from_block(profiler, document, {key: document.value(key) for key in keys})


def _from_block(profiler: Callable[..., T], document: Document, block: Any) -> T:
    _check(document, "profiler", block, profiler, _HANDLER)
    settings = dict(block)
    if "trace_handlers" in settings:
        raise document.error("profiler.trace_handlers", f"cannot be set here; use {_HANDLER}")
    if (schedule := settings.get("schedule")) is not None and not callable(schedule):
        settings["schedule"] = _schedule(document, schedule)
    if (handler := settings.pop(_HANDLER, None)) is not None:
        settings["trace_handlers"] = _build(document, f"profiler.{_HANDLER}", handler, JSONTraceHandler)
    return _build(document, "profiler", settings, profiler)


def _schedule(document: Document, value: Any) -> Schedule:
    path = "profiler.schedule"
    if value == "auto":
        return auto_schedule()
    if not isinstance(value, Mapping):
        raise wrong_value(document, path, "`auto` or indented `key: value` lines", value)
    return _build(document, path, value, auto_schedule if "budget" in value else cyclic_schedule)


def _check(document: Document, path: str, block: Any, target: Callable[..., Any], *also: str) -> None:
    """Refuses what our constructors would let through: they take the text `false,` for true."""
    if not isinstance(block, Mapping):
        raise wrong_value(document, path, "indented `key: value` lines", block)
    check_keys(document, path, block, target, also)
    for key, parameter in parameters_of(target).items():
        kinds = get_args(parameter.annotation) or (parameter.annotation,)
        if key in block and bool in kinds and not isinstance(block[key], kinds):
            raise wrong_value(document, joined(path, key), "true or false", block[key])
        if key in block and block[key] is None and type(None) not in kinds:
            raise document.error(joined(path, key), "has no value")


def _build(document: Document, path: str, block: Any, target: Callable[..., T]) -> T:
    _check(document, path, block, target)
    try:
        return target(**block)
    except ValueError as error:
        # Our constructors' messages start with the argument's name, or with `argument.key`.
        name, _, problem = str(error).partition(" ")
        name = name.removesuffix(":")
        if name.partition(".")[0] in block:
            raise document.error(joined(path, name), problem) from None
        raise document.error(path, str(error)) from None


def _is_near_profiler(key: Any) -> bool:
    return bool(get_close_matches(str(key).lower(), ["profiler"], cutoff=0.7))
