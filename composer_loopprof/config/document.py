"""A YAML file or a mapping, with errors that say where."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ..text import printable, suggestion
from .limits import MAX_BYTES, check_references, check_text


@dataclass(frozen=True)
class Document:
    """A configuration, with the name of its file for error messages."""

    source: str
    root: DictConfig
    unresolved: Any = None  # a file's content as plain data; the limits are for files only
    added: tuple[str, ...] = ()  # top-level keys that only an override gave
    blank: tuple[str, ...] = ()  # a file's top-level keys with nothing after the colon, not even `null`

    def error(self, path: str, problem: str) -> ValueError:
        return _error(self.source, path, problem)

    def top_keys(self) -> list[Any]:
        return list(self.root)

    def value(self, key: str) -> Any:
        """Resolves one top-level value to plain data. The others may need their job's own resolvers."""
        with _reading(self.source):
            check_references(self.unresolved, key)
            value = self.root[key]
            if OmegaConf.is_config(value):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            return value


def read_file(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Document:
    """Reads a YAML file, and applies `dotted.key=value` overrides."""
    source = os.fspath(path)
    with _reading(source):
        with open(source, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        check_text(content)
        as_typed = yaml.load(content, yaml.BaseLoader) or {}  # this loader leaves every value as text
        if not isinstance(as_typed, dict):
            raise ValueError("expected `key: value` lines at the top level")
        root: Any = OmegaConf.load(io.BytesIO(content))
    in_file = set(root)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        with _reading(f"{source}: the override {override}"):
            _apply(root, override)
    added = tuple(key for key in root if key not in in_file)
    blank = tuple(key for key, value in as_typed.items() if value == "")
    return Document(source, root, OmegaConf.to_container(root), added, blank)


def from_overrides(overrides: Sequence[str]) -> Document:
    """Gives the configuration that `dotted.key=value` overrides make, with no file."""
    root: Any = OmegaConf.create({"profiler": {}})
    for override in overrides:
        with _reading(f"the setting {override}"):
            _apply(root, override)
    return Document("", root, OmegaConf.to_container(root))


def from_mapping(mapping: Mapping[str, Any]) -> Document:
    if isinstance(mapping, DictConfig):  # not copied: its references may point into the job around it
        return Document("", mapping)
    with _reading(""):
        if not isinstance(mapping, Mapping):
            raise ValueError(f"expected a mapping, not {mapping!r}")
        return Document("", OmegaConf.create(dict(mapping), flags={"allow_objects": True}))


def _apply(root: DictConfig, override: str) -> None:
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise ValueError("expected dotted.key=value")
    if variable := re.match(r"variables\.([^.\[]+)", key):
        _check_variable(OmegaConf.to_container(root), variable[1])
    if re.match(r"\{\w+(:\S*)?\}", text):  # `folder={run_name}/x` is text, not the start of a mapping
        OmegaConf.update(root, key, text)
    else:
        check_text(text.encode())
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        OmegaConf.update(root, key, parsed["value"])


def _check_variable(unresolved: Any, name: str) -> None:
    """Refuses an override of a variable that does not exist, which would silently change nothing."""
    declared = unresolved.get("variables")
    if isinstance(declared, dict) and name not in declared and f"variables.{name}}}" not in str(unresolved):
        raise ValueError(f"there is no such variable; {suggestion(name, map(str, declared))}")


def _error(*parts: str) -> ValueError:
    return ValueError(printable(": ".join(filter(None, parts))))


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise _error(source, _describe(error)) from None


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if re.search(r":\s+\{\w+\}[^\n]*\Z", (mark.buffer or "")[: mark.pointer]):
            problem += "; put quotes around a value that starts with a {placeholder}"
        return f"line {mark.line + 1}: {problem}"
    if isinstance(error, yaml.reader.ReaderError):
        return f"it is not text in UTF-8 or UTF-16 (at position {error.position}: {error.reason})"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    first_line = str(error).partition("\n")[0]
    key = getattr(error, "full_key", None)
    if "Missing mandatory value: " in first_line:
        if not isinstance(error, MissingMandatoryValue):  # the message ends with the reference to it
            key = first_line.rpartition(" ")[2]
        return f"{key}: has no value yet; replace the ??? or add the override {key}=..."
    return f"{key}: {first_line}" if key else first_line
