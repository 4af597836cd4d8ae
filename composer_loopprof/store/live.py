"""The two small files through which a running job is seen and asked: heartbeats, and a request.

Both are rewritten in place. On a shared file system a new name can stay unseen for half a minute.
"""

import os
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .names import RECORDS

MAX_CAPTURE_STEPS = 1_000
# A rank that has been in one span for longer counts as stuck.
STUCK_AFTER_S = 5
_MAX_BYTES = 1_000_000

T = TypeVar("T")


class Heartbeat(Struct, kw_only=True):
    state: Literal["running", "finished", "failed"]
    stream: str = ""
    step: int = 0
    steps_per_s: float = 0.0
    span: str = ""
    span_s: float = 0.0
    stack: list[str] = []  # outermost first; only once the span has lasted a while
    traces: bool = True  # whether the job's `ranks` include this one
    request: str = ""  # the last one that it has seen
    is_served: bool = False
    calls_ended: int = 0  # a record that knows of fewer has lost its end


class CaptureRequest(Struct, kw_only=True):
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{1,32}$")]
    launch: str
    ranks: list[int]
    steps: Annotated[int, Meta(ge=1, le=MAX_CAPTURE_STEPS)]
    # Ranks see the request at different moments. Waiting for this stream and step lines them up.
    start: tuple[str, int] | None = None

    @property
    def reason(self) -> str:
        return f"request {self.id}"


def heartbeat_path(record: Path) -> Path:
    return record.with_suffix(".heartbeat")


def request_path(run_folder: Path) -> Path:
    return run_folder / RECORDS / "request"


def rewrite(path: Path, content: Struct) -> None:
    """Never truncates first, so a reader finds a whole first line."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(msgspec.json.encode(content) + b"\n")
        file.truncate()


def read(path: Path, content: type[T]) -> tuple[T, float] | None:
    """What the file holds and when it was written; None if it is missing, empty or malformed."""
    try:
        with path.open("rb") as file:
            line = file.readline(_MAX_BYTES)
            return msgspec.json.decode(line, type=content), os.fstat(file.fileno()).st_mtime
    except (OSError, ValueError, msgspec.DecodeError):
        return None
