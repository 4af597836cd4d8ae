"""What the run folder remembers of each cycle, beside its trace."""

from typing import Any

from msgspec import Struct


class CycleNote(Struct, kw_only=True):
    stream: str
    epoch: int
    rank: int
    steps: list[int]
    partial: bool
    reason: str
    path: str = ""  # relative to the run folder, if inside it
    digest: dict[str, Any] = {}
