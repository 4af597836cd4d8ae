"""Choosing the adapter for a host."""

from typing import Any

from ..record.recorder import Recorder
from .seams import Handle


def attach(
    recorder: Recorder, profiler: Any, host: Any, stream: str | None, model: Any, optimizer: Any
) -> Handle:
    raise ValueError(f"cannot attach to a {type(host).__name__}")
