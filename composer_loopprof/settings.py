"""The Profiler's arguments, checked and grouped."""

import inspect
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from .faults import ignoring
from .schedule import Schedule, TorchSchedule
from .store.names import Output, absolute
from .text import suggestion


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
    sample_stacks: bool
    quiet: bool
    peak_flops: float | None = None
    # Where relative folders start, since the job may change its directory.
    directory: str = field(default_factory=lambda: absolute("."))
    # Equal in all processes that one `loopprof run` has started.
    command: str = ""
    # The arguments that did not survive pickling, if this Profiler is a copy.
    lost: tuple[str, ...] = ()


def gzipped(name: str) -> str:
    return name if name.endswith(".gz") else f"{name}.gz"


def checked_schedule(schedule: Any) -> Schedule:
    if not callable(schedule) or getattr(schedule, "__name__", "") in ("cyclic_schedule", "auto_schedule"):
        raise ValueError(
            f"schedule must be a function of the state, such as cyclic_schedule(), not {schedule!r}"
        )
    if inspect.isfunction(schedule) and schedule.__module__ == "torch.profiler.profiler":
        try:
            return TorchSchedule(**inspect.getclosurevars(schedule).nonlocals)
        except TypeError:
            raise ValueError(
                "schedule is of a kind that this version does not know; use cyclic_schedule()"
            ) from None
    return schedule


def checked_peak(peak: Any) -> float | None:
    if peak is not None and (
        isinstance(peak, bool) or not isinstance(peak, Real) or not 0 < float(peak) < 1e30
    ):
        raise ValueError(f"peak_flops must be a positive number of FLOP/s, such as 989e12, not {peak!r}")
    return None if peak is None else float(peak)


def checked_handlers(handlers: Any) -> list[Any]:
    listed = list(handlers) if isinstance(handlers, list | tuple) else [] if handlers is None else [handlers]
    for handler in listed:
        if isinstance(handler, type) or not hasattr(handler, "process_duration_event"):
            raise ValueError(f"trace_handlers must be TraceHandler instances, not {handler!r}")
    return listed


def check_memory_timeline(name: str, torch: TorchSettings) -> None:
    if not name.endswith(".html"):
        raise ValueError(f"torch_prof_memory_filename must end in .html, not {name!r}")
    if not (torch.enabled and torch.profile_memory):
        raise ValueError("torch_prof_memory_filename needs torch.profiler with torch_prof_profile_memory")


def set_of(argument: str, values: Any, kind: type, described: str) -> frozenset[Any] | None:
    if values is None:
        return None
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    for value in listed:
        if (
            not isinstance(value, kind)
            or isinstance(value, bool)
            or (isinstance(value, Integral) and value < 0)
        ):
            raise ValueError(f"{argument} must be a list of {described}, not {values!r}")
    return frozenset(listed)


def pickled(value: Any, profiler: object) -> bytes:
    """Pickles one argument of a Profiler, which may refer back to it. What cannot be pickled is empty."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> str | None:
            return "profiler" if part is profiler else None

    with ignoring(Exception):  # a lambda, an open file, or anything that the user's own code raises
        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    return b""


def unpickled(content: bytes, profiler: object) -> Any:
    """Loads what `pickled` made, for the Profiler's copy. It is None if that fails."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return profiler

    with ignoring(Exception):
        return Unpickler(io.BytesIO(content)).load()
    return None
