"""The `profiler:` block, in llm-foundry's shape. Reading it imports and runs nothing that it names."""

import inspect
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf

from ..handlers import JSONTraceHandler
from ..schedule import cyclic_schedule
from .arguments import check_arguments, joined
from .document import Document, from_mapping

T = TypeVar("T")

_BLOCKS = ("schedule", "json_trace_handler")


def from_document(profiler: Callable[..., T], document: Document) -> T | None:
    if "profiler" not in (keys := document.keys()):
        near = get_close_matches("profiler", [str(key).lower() for key in keys], n=1)
        meant = next(
            (f"; is `{key}` meant to be `profiler`?" for key in keys if [str(key).lower()] == near), ""
        )
        if not meant and _is_bare_block(profiler, keys):
            meant = "; indent the settings under a `profiler:` line"
        raise document.error("", f"there is no `profiler` key{meant}")
    if (block := document.value("profiler")) is None:
        return None
    if isinstance(block, Mapping) and "trace_handlers" in block:
        raise document.error("profiler.trace_handlers", "cannot be set in a file; use json_trace_handler")
    check_arguments(document, "profiler", block, profiler, also=_BLOCKS)
    settings = dict(block)
    if (schedule := settings.get("schedule")) is not None and not callable(schedule):
        settings["schedule"] = _build(document, "profiler.schedule", schedule, cyclic_schedule)
    if (handler := settings.pop("json_trace_handler", None)) is not None:
        settings["trace_handlers"] = _build(
            document, "profiler.json_trace_handler", handler, JSONTraceHandler
        )
    return _build(document, "profiler", settings, profiler)


def from_config(profiler: Callable[..., T], mapping: Mapping[str, Any] | None) -> T | None:
    if mapping is None:
        return None
    document = from_mapping(mapping)
    if "profiler" not in mapping and (not mapping or _is_bare_block(profiler, document.keys())):
        if isinstance(mapping, DictConfig):  # its references point into the job that it is part of
            mapping = {key: document.value(key) for key in document.keys()}  # noqa: SIM118
        document = from_mapping({"profiler": OmegaConf.to_container(from_mapping(mapping).root)})
    return from_document(profiler, document)


def _is_bare_block(profiler: Callable[..., Any], keys: list[Any]) -> bool:
    known = [*inspect.signature(profiler).parameters, *_BLOCKS]
    return any(get_close_matches(str(key), known, cutoff=0.9) for key in keys)


def _build(document: Document, path: str, block: Any, target: Callable[..., T]) -> T:
    check_arguments(document, path, block, target, also=_BLOCKS if path == "profiler" else ())
    try:
        return target(**block)
    except ValueError as error:
        # Our constructors' messages start with the argument's name.
        name, _, problem = str(error).partition(" ")
        raise (
            document.error(joined(path, name), problem) if name in block else document.error(path, str(error))
        ) from None
