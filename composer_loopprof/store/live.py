"""The two small files through which a running job is seen and asked: heartbeats, and a request.

Both are rewritten in place. On a shared file system a new name can stay unseen for half a minute.
"""

import os
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .communication import Communication, Line
from .names import RECORDS

MAX_CAPTURE_STEPS = 1_000
# A rank that has been in one span for longer counts as stuck.
STUCK_AFTER_S = 5
_MAX_BYTES = 1_000_000
# Work that may well take long.
COMPILE, CHECKPOINT, EVALUATION = "a compile", "a checkpoint", "an evaluation"

T = TypeVar("T")


class Bystander(Struct, omit_defaults=True):
    """Another thread of a rank, or a worker of the loader that it waits for."""

    name: str
    stack: list[str] = []  # outermost first
    where: Line | None = None
    is_idle: bool = False  # a worker that has nothing to do
    exit_code: int | None = None  # of a worker that has ended; a signal's number is negative


class Standstill(Struct, omit_defaults=True):
    """A loop that has been in one span for a while."""

    seconds: float = 0.0  # for which neither its stack nor its collectives have changed
    where: Line | None = None
    work: str = ""  # COMPILE, CHECKPOINT or EVALUATION, if it is in one
    is_computing: bool = False
    threads: list[Bystander] = []
    workers: list[Bystander] = []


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
    is_starting: bool = False  # whether its first step is still to come
    standstill: Standstill | None = None
    longest_standstill_s: float = 0.0  # of those that it has got over
    communication: Communication | None = None  # in a standstill, and after the call
    has_failed_waiting: bool = False  # whether a collective has raised the error that ended it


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
