"""The Profiler's arguments, checked and grouped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from .schedule import Schedule
from .store.names import Output
from .words import suggestion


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


@dataclass(frozen=True)
class SlowdownSettings:
    factor: float = 2.0
    steps: int = 5
    cooldown_s: float = 600.0
    max_captures: int = 3


_SLOWDOWN_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "factor": (Real, lambda value: value > 1, "a number above 1"),
    "steps": (Integral, lambda value: 1 <= value <= 40, "an integer from 1 to 40"),
    "cooldown_s": (Real, lambda value: value >= 0, "a number of at least 0"),
    "max_captures": (Integral, lambda value: value >= 1, "an integer of at least 1"),
}


def slowdown_settings(given: object) -> SlowdownSettings | None:
    if given is None or isinstance(given, bool):
        return SlowdownSettings() if given else None
    values: Mapping[str, Any] = given if isinstance(given, Mapping) else {"factor": given}
    for key, value in values.items():
        name = f"trace_on_slowdown.{key}" if values is given else "trace_on_slowdown"
        if key not in _SLOWDOWN_RULES:
            raise ValueError(f"{name} is unknown; {suggestion(key, _SLOWDOWN_RULES)}")
        kind, is_allowed, expected = _SLOWDOWN_RULES[key]
        if isinstance(value, bool) or not isinstance(value, kind) or not is_allowed(value):
            raise ValueError(f"{name} must be {expected}, not {value!r}")
    return SlowdownSettings(**values)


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
    slowdown: SlowdownSettings | None
