"""Refusing a file that is too large, or would be once expanded, before anything expands it."""

import re
import unicodedata
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000  # keys included, and aliases expanded
MAX_DEPTH = 40

# YAML takes these for letters, so a line that is indented with them would fall out of its block.
_ODD_SPACE = re.compile(r"(?:^-?|:)([\xa0\u2000-\u200b\u202f\u3000])")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([^${}:,\s]*)")

_Path = tuple[str, ...]


def check_text(text: bytes) -> None:
    """Refuses YAML that is past a limit, or has a pasted character for a space. It builds no values."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    values = 0
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # until it ends, an alias of it would expand for ever
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
            if event.start_mark and not event.style and (odd := _ODD_SPACE.search(event.value)):
                line, name = event.start_mark.line + 1, unicodedata.name(odd[1]).lower()
                raise ValueError(f"line {line}: found a pasted character ({name}); type a plain space")
        if values > MAX_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values, with aliases expanded")
        if len(open_nodes) > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def check_references(unresolved: Any, key: str) -> None:
    """Refuses `${...}` references under `key` that multiply past the limits, before OmegaConf meets them."""
    pending: list[_Path] = [(key,)]
    values = characters = 0
    while pending:
        path, node = _follow(unresolved, pending.pop())
        if isinstance(node, dict | list):
            pending += [(*path, str(name)) for name in (node if isinstance(node, dict) else range(len(node)))]
        elif isinstance(node, str):
            characters += len(node)
            for dots, target in _REFERENCE.findall(node):
                if names := re.findall(r"[^.\[\]]+", target):
                    pending.append((*path[: -len(dots)], *names) if dots else tuple(names))
        values += 1
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise ValueError(
                f"{key}: its ${{...}} references are circular, or expand past the limit of "
                f"{MAX_VALUES:,} values or {MAX_BYTES:,} characters"
            )


def _follow(node: Any, path: _Path) -> tuple[_Path, Any]:
    """Finds the node at a path, or None. It stops early at text, which may be another reference."""
    for depth, name in enumerate(path):
        if isinstance(node, dict) and name in node:
            node = node[name]
        elif isinstance(node, list) and name.isdecimal() and int(name) < len(node):
            node = node[int(name)]
        else:
            return path[:depth], node if isinstance(node, str) else None
    return path, node
