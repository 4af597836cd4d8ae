"""The Profiler's arguments, checked and grouped."""

from dataclasses import dataclass
from typing import Any

from .schedule import Schedule
from .store.names import Output


@dataclass(frozen=True)
class TorchSettings:
    enabled: bool
    record_shapes: bool
    profile_memory: bool
    with_stack: bool
    with_flops: bool


@dataclass(frozen=True)
class SystemSettings:
    cpu: bool
    memory: bool
    disk: bool
    net: bool
    interval_s: float


@dataclass
class Settings:
    """`schedule` and `handlers` can be replaced later, as on Composer's Profiler."""

    schedule: Schedule
    handlers: list[Any]
    folder: str
    ranks: frozenset[int] | None
    trace_streams: frozenset[str] | None
    torch: TorchSettings
    system: SystemSettings
    # The trace, then the memory timeline if there is one. An empty folder stands for the default.
    outputs: tuple[Output, ...]
