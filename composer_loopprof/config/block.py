"""The `profiler:` block, in llm-foundry's shape. Reading it imports and runs nothing that it names."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar

from ..handlers import JSONTraceHandler
from ..schedule import Schedule, auto_schedule, cyclic_schedule
from .arguments import check_arguments, joined, parameters_of, wrong_value
from .document import Document, from_mapping

T = TypeVar("T")

_INNER_BLOCKS = ("schedule", "json_trace_handler")


def from_document(profiler: Callable[..., T], document: Document) -> T | None:
    """Builds a profiler from a document's `profiler:` block, or returns None if that is empty."""
    keys = document.top_keys()
    if "profiler" not in keys:
        raise document.error("", f"there is no `profiler` key{_what_was_meant(profiler, keys)}")
    for key in document.added:
        if key != "profiler" and (_is_near_profiler(key) or key in _settings(profiler)):
            raise document.error(key, "this override would change nothing; start it with `profiler.`")
    if (block := document.value("profiler")) is not None:
        return _from_block(profiler, document, block)
    for key in keys[keys.index("profiler") + 1 :][:1]:
        if key in _settings(profiler) and key != "folder":  # a job may well have a folder of its own
            raise document.error(key, "is outside the empty `profiler:` block above it; indent it")
    return None


def from_config(profiler: Callable[..., T], mapping: Mapping[str, Any] | None) -> T | None:
    """Builds a profiler from a mapping that is the block, or that has one."""
    if mapping is None:
        return None
    document = from_mapping(mapping)
    keys = document.top_keys()
    if "profiler" in keys or not _are_settings(profiler, keys):
        return from_document(profiler, document)
    return _from_block(profiler, document, {key: document.value(key) for key in keys})


def _from_block(profiler: Callable[..., T], document: Document, block: Any) -> T:
    check_arguments(document, "profiler", block, profiler, also=_INNER_BLOCKS)
    settings = dict(block)
    if "trace_handlers" in settings:
        raise document.error("profiler.trace_handlers", "cannot be set here; use json_trace_handler")
    if (schedule := settings.get("schedule")) is not None and not callable(schedule):
        settings["schedule"] = _schedule(document, schedule)
    if (handler := settings.pop("json_trace_handler", None)) is not None:
        path = "profiler.json_trace_handler"
        settings["trace_handlers"] = _build(document, path, handler, JSONTraceHandler)
    return _build(document, "profiler", settings, profiler)


def _schedule(document: Document, value: Any) -> Schedule:
    path = "profiler.schedule"
    if value == "auto":
        return auto_schedule()
    if not isinstance(value, Mapping):
        raise wrong_value(document, path, "`auto` or indented `key: value` lines", value)
    return _build(document, path, value, auto_schedule if "budget" in value else cyclic_schedule)


def _build(document: Document, path: str, block: Any, target: Callable[..., T]) -> T:
    check_arguments(document, path, block, target)
    try:
        return target(**block)
    except ValueError as error:
        # Our constructors' messages start with the argument's name, or with `argument.key`.
        name, _, problem = str(error).partition(" ")
        name = name.removesuffix(":")
        if name.partition(".")[0] in block:
            raise document.error(joined(path, name), problem) from None
        raise document.error(path, str(error)) from None


def _what_was_meant(profiler: Callable[..., Any], keys: Sequence[Any]) -> str:
    if near := next(filter(_is_near_profiler, keys), None):
        return f"; is `{near}` meant to be `profiler`?"
    if not keys:
        return "; it is empty"
    return "; indent the settings under a `profiler:` line" if _are_settings(profiler, keys) else ""


def _is_near_profiler(key: Any) -> bool:
    return bool(get_close_matches(str(key).lower(), ["profiler"], cutoff=0.7))


def _settings(profiler: Callable[..., Any]) -> list[str]:
    return [*parameters_of(profiler), *_INNER_BLOCKS]


def _are_settings(profiler: Callable[..., Any], keys: Sequence[Any]) -> bool:
    """Whether half the keys resemble settings. One proves little: a job has a `scheduler` of its own."""
    known = _settings(profiler)
    return 2 * sum(bool(get_close_matches(str(key), known, cutoff=0.8)) for key in keys) >= len(keys)
