"""Which batches are traced."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import Enum
from numbers import Integral
from typing import Any


class ProfilerAction(Enum):
    """What happens to one batch. Every batch is timed, whatever its action."""

    SKIP = "skip"
    WARMUP = "warmup"
    ACTIVE = "active"
    ACTIVE_AND_SAVE = "active_and_save"

    @classmethod
    def _missing_(cls, value: object) -> "ProfilerAction | None":
        # Lets Composer's own ProfilerAction, and names in any case, convert to ours.
        return cls.__members__.get(str(getattr(value, "value", value)).upper())


SKIP, WARMUP, ACTIVE, ACTIVE_AND_SAVE = ProfilerAction
Schedule = Callable[[Any], ProfilerAction]


@dataclass(frozen=True)
class CyclicSchedule:
    skip_first: int
    wait: int
    warmup: int
    active: int
    repeat: int

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), int(field.name == "active")
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise ValueError(f"{field.name} must be an integer of at least {least}, not {value!r}")

    def __call__(self, state: Any) -> ProfilerAction:
        batch = int(state.timestamp.batch_in_epoch)
        resumed_at = getattr(getattr(state, "profiler", None), "resumption_batch_idx", 0)
        length = self.wait + self.warmup + self.active
        cycle, position = divmod(batch - resumed_at - self.skip_first, length)
        if cycle < 0 or 0 < self.repeat <= cycle or position < self.wait:
            return SKIP
        if position < self.wait + self.warmup:
            return WARMUP
        ends_epoch = state.dataloader_len is not None and batch == int(state.dataloader_len) - 1
        return ACTIVE_AND_SAVE if position == length - 1 or ends_epoch else ACTIVE


def cyclic_schedule(
    skip_first: int = 0, wait: int = 0, warmup: int = 1, active: int = 4, repeat: int = 1
) -> Schedule:
    """In every epoch, skip `skip_first` batches, then run `repeat` cycles (0: until the epoch ends).

    A cycle skips `wait` batches, warms up for `warmup` and records `active` into one trace.
    """
    return CyclicSchedule(skip_first, wait, warmup, active, repeat)


class DefaultSchedule(CyclicSchedule):
    """The schedule of a Profiler that is given none. Unlike any other, it is held to a budget."""


DEFAULT_SCHEDULE = DefaultSchedule(skip_first=0, wait=0, warmup=1, active=4, repeat=1)


def as_cyclic(schedule: Schedule) -> CyclicSchedule | None:
    """The numbers of a cyclic schedule, ours or Composer's. They tell a short cycle from a whole one."""
    if getattr(schedule, "__module__", None) == "composer.profiler.profiler_schedule":
        return CyclicSchedule(**inspect.getclosurevars(schedule).nonlocals)
    return schedule if isinstance(schedule, CyclicSchedule) else None
