"""Writes docs/api.md from the docstrings of the package's public names."""

import inspect
import json
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from textwrap import dedent
from typing import Any

import composer_loopprof

PAGE = Path(__file__).parents[1] / "docs/api.md"
# What a job uses comes first. Any other public name follows.
ORDER = (
    "Profiler",
    "auto_schedule",
    "cyclic_schedule",
    "ProfilerAction",
    "Marker",
    "load",
    "Summary",
    "compare",
)
# These have no underscore only because Composer calls them.
FOR_COMPOSER = {"remote_filenames", "resumption_batch_idx", "bind_to_state", "run_event"}
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


def page() -> str:
    names = [*ORDER, *(name for name in composer_loopprof.__all__ if name not in ORDER)]
    exports = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
    blocks = [
        "<!-- Edit the docstrings, and run scripts/write_api_reference.py. -->\n# Python API",
        f"`composer_loopprof` exports {exports} and `__version__`. Everything else is private.",
    ]
    for name in names:
        thing = getattr(composer_loopprof, name)
        blocks += [f"## {name}", *described(thing)]
        for member in members(thing):
            blocks += [f"### {name}.{member}", *described(getattr(thing, member))]
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", "\n\n".join(blocks)) + "\n"


def members(thing: Any) -> Iterator[str]:
    """Yields a class's own methods and properties, without other names for the same method."""
    for name, member in vars(thing).items():
        is_method = inspect.isroutine(member) and member.__name__ == name
        if (is_method or isinstance(member, property)) and name[0] != "_" and name not in FOR_COMPOSER:
            yield name


def described(thing: Any) -> Iterator[str]:
    """Yields a docstring in Google's style as blocks of Markdown."""
    summary, *parts = SECTION.split(inspect.getdoc(thing))
    yield summary.strip()
    if inspect.isroutine(thing) and "Args" not in parts and (names := list(parameters(thing))):
        yield "Arguments: " + ", ".join(f"`{name}`" for name in names) + "."
    for title, indented in zip(parts[::2], parts[1::2], strict=True):
        body = dedent(indented).strip()
        if title == "Args":
            yield from arguments(thing, entries(body))
        elif title == "Attributes":
            yield "\n".join(f"- `{name}`: {text}" for name, text in entries(body).items())
        elif title == "Raises":
            yield from (f"Raises `{name}` {lowered(text)}" for name, text in entries(body).items())
        elif title == "Returns":
            yield f"Returns {lowered(body)}"
        else:
            yield f"```pycon\n{body}\n```"


def arguments(thing: Any, meanings: dict[str, str]) -> Iterator[str]:
    taken = parameters(thing)
    if list(meanings) != list(taken):
        raise ValueError(f"{thing.__qualname__} describes {list(meanings)}, and takes {list(taken)}")
    yield "\n".join(f"- `{with_default(taken[name])}`: {text}" for name, text in meanings.items())
    if keywords := [name for name, one in taken.items() if one.kind is one.KEYWORD_ONLY]:
        yield f"From `{keywords[0]}` on, arguments are passed by keyword."


def parameters(thing: Any) -> dict[str, inspect.Parameter]:
    return {name: one for name, one in inspect.signature(thing).parameters.items() if name != "self"}


def entries(body: str) -> dict[str, str]:
    """Reads `name: text` entries, whose further lines are indented."""
    return dict(line.split(": ", 1) for line in re.sub(r"\n +", " ", body).splitlines())


def with_default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return parameter.name
    return f"{parameter.name}={shown(parameter.default)}"


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(shown, value))})"
    if isinstance(value, Enum):
        return value.name
    return json.dumps(value) if isinstance(value, str) else repr(value)


def lowered(text: str) -> str:
    return text[0].lower() + text[1:]


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
