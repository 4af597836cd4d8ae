"""Where files go: placeholders, the folder's layout, and never overwriting by accident."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from string import Formatter
from typing import Any, Literal

from msgspec import Struct

from ..masking import masked_name
from ..text import printable, suggestion

UNNAMED_RUN = "loopprof_run"
RECORDS = "loopprof"
PENDING = "loopprof/pending"
TRACES = "torch_traces"
# torch-tb-profiler reads a folder once and sorts names as text: so a folder per cycle, padded.
CYCLE_SUBFOLDER = "{stream}-ep{stream_epoch:05d}-step{step:09d}"

RUN_FIELDS: dict[str, Any] = {
    "run_name": "",
    **dict.fromkeys(("rank", "local_rank", "world_size", "local_world_size", "node_rank"), 0),
}
COUNT_FIELDS = ("epoch", "batch", "batch_in_epoch", "sample", "sample_in_epoch", "token", "token_in_epoch")
CLOCK_FIELDS = ("total_wct", "epoch_wct", "batch_wct")
CYCLE_FIELDS: dict[str, Any] = {
    **RUN_FIELDS,
    **dict.fromkeys((*COUNT_FIELDS, "step", "stream_epoch"), 0),
    **dict.fromkeys(CLOCK_FIELDS, 0.0),
    "stream": "",
}


class Output(Struct, frozen=True):
    """One file that each cycle produces. In the settings its names are templates; in a job, filled in."""

    kind: Literal["trace", "memory", "events", "merged"]
    folder: str
    name: str
    remote_name: str | None = None
    overwrite: bool = False
    keep: int = -1


def is_url(folder: object) -> bool:
    return "://" in str(folder)


def shown_location(location: str) -> str:
    """A folder or a file as messages and reports name it: a URL loses its credentials."""
    return masked_name(location) if is_url(location) else location


def is_inside(path: Path, folder: Path) -> bool:
    """Whether a path lies in a folder, with every link followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def check_template(argument: str, template: object, known: Mapping[str, Any]) -> None:
    if template is None:
        return
    if not isinstance(template, str | os.PathLike):
        raise ValueError(f"{argument} must be text, not {template!r}")
    text = os.fspath(template)
    try:
        unknown = [
            name for _, name, _, _ in Formatter().parse(text) if name is not None and name not in known
        ]
        if not unknown:
            text.format_map(known)
    except (ValueError, LookupError) as error:
        raise ValueError(f"{argument} {text!r} is malformed ({error}); write a literal brace twice") from None
    if unknown:
        raise ValueError(f"{argument} cannot use {{{unknown[0]}}}; {suggestion(unknown[0], known)}")


def check_local(argument: str, folder: object) -> None:
    if is_url(folder):
        raise ValueError(
            f"{argument} must be a local path; put a URL in a remote file name or Profiler's folder"
        )


def check_keep(argument: str, keep: object) -> None:
    if isinstance(keep, bool) or not isinstance(keep, int):
        raise ValueError(f"{argument} must be an integer (-1 keeps all), not {keep!r}")


def path_part(text: str) -> str:
    """A user's name as exactly one component of a path."""
    part = re.sub(r'[/\\:*?"<>|]' if os.name == "nt" else "/", "_", printable(text))
    part = part.encode()[:160].decode(errors="ignore")
    return part if part.strip(".") else "_" + part


def fill(template: str, fields: Mapping[str, Any]) -> str:
    return template.format_map({k: path_part(v) if isinstance(v, str) else v for k, v in fields.items()})


def versioned(name: str, version: int) -> str:
    # In front, because viewers recognize a file by its ending.
    head, tail = os.path.split(name) if os.path.isabs(name) else ("", name)
    return name if version == 1 else os.path.join(head, f"v{version}-{tail}")


def free_version(name: str, is_taken: Callable[[str], bool]) -> int:
    return next(version for version in count(1) if not is_taken(versioned(name, version)))


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` on success: viewers skip a half-written file for good."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def default_run_name() -> str:
    return os.environ.get("RUN_NAME", UNNAMED_RUN)


def absolute(path: str, start: str = ".") -> str:
    """Resolves `~` and a path from `start`. If the working directory has been removed, it stays relative."""
    with suppress(OSError):
        return str(Path(start, os.path.expanduser(path)).absolute())
    return path


def snapshot_path(record: Path) -> Path:
    """Gives the place of the allocator's snapshot that belongs to a record."""
    return record.with_suffix(".pickle")
