"""A YAML file or a mapping, within limits, with errors that say where."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000  # with aliases expanded
MAX_DEPTH = 40

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([^${}:,\s]*)")


class ConfigError(ValueError):
    pass


@dataclass(frozen=True)
class Document:
    source: str
    root: DictConfig

    def error(self, path: str, problem: str) -> ConfigError:
        return ConfigError(": ".join(filter(None, (self.source, path, problem))))

    def keys(self) -> list[Any]:
        return list(self.root)

    def value(self, key: str) -> Any:
        """One top-level value as plain data. The others may need resolvers that only the job has."""
        _check_expansion(self, key)
        with _reading(self.source):
            value = self.root[key]
            return (
                OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                if OmegaConf.is_config(value)
                else value
            )


def read_file(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Document:
    source = os.fspath(path)
    with _reading(source):
        with open(source, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if _check_size(content) not in (yaml.MappingStartEvent, None):
            raise ValueError("expected `key: value` lines at the top level")
        root = OmegaConf.load(io.BytesIO(content))
    assert isinstance(root, DictConfig)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        with _reading(f"{source}: the override {override}"):
            key, equals, value = override.partition("=")
            if not key or not equals:
                raise ValueError("expected dotted.key=value")
            _check_size(value.encode())
            # Outside a file, `folder={run_name}/x` is meant as text, not as the start of a mapping.
            is_template = re.match(r"\{\w+(:\S*)?\}", value)
            parsed = (
                value if is_template else OmegaConf.to_container(OmegaConf.from_dotlist([f"v={value}"]))["v"]
            )  # type: ignore[index, call-overload]
            OmegaConf.update(root, key, parsed)
    return Document(source, root)


def from_mapping(mapping: Mapping[str, Any]) -> Document:
    with _reading(""):
        if not isinstance(mapping, Mapping):
            raise ValueError(f"expected a mapping, not {mapping!r}")
        is_ready = isinstance(mapping, DictConfig)
        return Document(
            "", mapping if is_ready else OmegaConf.create(dict(mapping), flags={"allow_objects": True})
        )  # type: ignore[arg-type]


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise ConfigError(": ".join(filter(None, (source, _describe(error))))) from None


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        line = (mark.buffer or "")[: mark.pointer].rpartition("\n")[2]
        hint = ""
        if re.search(r":\s+\{\w+", line):
            hint = "; put quotes around a value that starts with a {placeholder}"
        elif "\\t" in str(error.problem):
            hint = "; indent with spaces, not tabs"
        return f"line {mark.line + 1}: {error.problem}{hint}"
    if isinstance(error, yaml.reader.ReaderError):
        return f"it is not text in UTF-8 or UTF-16 (at byte {error.position}: {error.reason})"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    first_line = str(error).partition("\n")[0]
    return f"{key}: {first_line}" if (key := getattr(error, "full_key", None)) else first_line


def _check_size(content: bytes) -> type | None:
    """Counts values without building any, and returns the kind of the top one."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    values, top = 0, None
    open_nodes: list[tuple[str | None, int]] = []
    anchors: dict[str | None, int] = {}
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.NodeEvent):
            top = top or type(event)
        if isinstance(event, yaml.AliasEvent):
            is_recursive = any(anchor == event.anchor for anchor, _ in open_nodes)
            values += MAX_VALUES if is_recursive else anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchors[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if values > MAX_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values, with aliases expanded")
        if len(open_nodes) > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    return top


def _check_expansion(document: Document, key: str) -> None:
    """`${...}` can multiply like aliases do, so follow the references before OmegaConf does."""
    root = OmegaConf.to_container(document.root)
    pending: list[tuple[str, ...]] = [(key,)]
    values = characters = 0
    while pending:
        path, node = _deepest(root, pending.pop())
        if isinstance(node, dict | list):
            pending += [(*path, str(name)) for name in (node if isinstance(node, dict) else range(len(node)))]
        elif isinstance(node, str):
            characters += len(node)
            for dots, target in _REFERENCE.findall(node):
                start = path[: -len(dots)] if dots else ()
                if parts := tuple(filter(None, re.split(r"[.\[\]]", target))):
                    found, _ = _deepest(root, (*start, *parts))
                    pending += [found] if found else []
        values += 1
        if values > MAX_VALUES or characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES:,} characters"
            raise document.error(
                key, f"its ${{...}} references are circular, or expand past the limit of {limits}"
            )


def _deepest(node: Any, path: tuple[str, ...]) -> tuple[tuple[str, ...], Any]:
    """Follows a path until it ends or meets a reference. Returns nothing if it leads nowhere."""
    for depth, name in enumerate(path):
        if isinstance(node, dict) and name in node:
            node = node[name]
        elif isinstance(node, list) and name.isdigit() and int(name) < len(node):
            node = node[int(name)]
        else:
            return (path[:depth], node) if isinstance(node, str) else ((), None)
    return path, node
