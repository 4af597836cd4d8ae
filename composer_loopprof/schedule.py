"""Which batches are traced."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import Enum
from numbers import Integral, Real
from typing import Any


class ProfilerAction(Enum):
    """What a schedule decides for one step. Every step is timed, whatever its action.

    Attributes:
        SKIP: The step is only timed.
        WARMUP: It runs under torch.profiler, and is left out of the trace.
        ACTIVE: It is in the trace.
        ACTIVE_AND_SAVE: It is the trace's last step.

    Example:
        >>> def step_100(state):
        ...     return ProfilerAction.ACTIVE_AND_SAVE if state.timestamp.batch == 100 else ProfilerAction.SKIP
    """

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
class Cycles:
    """The shape of a schedule that repeats. `cyclic_schedule` describes the numbers."""

    skip_first: int
    wait: int
    warmup: int
    active: int
    repeat: int
    skip_first_wait: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 1 if field.name == "active" else 0
            is_flag = field.name == "skip_first_wait"
            if not isinstance(value, Integral) or value < least or (isinstance(value, bool) and not is_flag):
                raise ValueError(f"{field.name} must be an integer of at least {least}, not {value!r}")

    @property
    def steps_before_trace(self) -> int:
        return self.skip_first + (0 if self.skip_first_wait else self.wait) + self.warmup

    def action_at(self, step: int) -> ProfilerAction:
        length = self.wait + self.warmup + self.active
        since_first_warmup = step - self.steps_before_trace + self.warmup
        cycle, position = divmod(since_first_warmup, length)
        if cycle < 0 or 0 < self.repeat <= cycle or position >= self.warmup + self.active:
            return SKIP
        if position < self.warmup:
            return WARMUP
        return ACTIVE_AND_SAVE if position == self.warmup + self.active - 1 else ACTIVE


class CyclicSchedule(Cycles):
    """Starts anew in every epoch, as Composer's does."""

    def __call__(self, state: Any) -> ProfilerAction:
        batch = int(state.timestamp.batch_in_epoch)
        resumed_at = getattr(getattr(state, "profiler", None), "resumption_batch_idx", 0)
        action = self.action_at(batch - resumed_at)
        if action is ACTIVE and state.dataloader_len is not None and batch == int(state.dataloader_len) - 1:
            return ACTIVE_AND_SAVE
        return action


class TorchSchedule(Cycles):
    """Stands for a `torch.profiler.schedule`. It is called with the number of steps that a stream has had."""

    def __call__(self, step: int) -> ProfilerAction:
        return self.action_at(step)


def cyclic_schedule(
    skip_first: int = 0,
    wait: int = 0,
    warmup: int = 1,
    active: int = 4,
    repeat: int = 1,
    skip_first_wait: int = 0,
) -> Schedule:
    """Returns a schedule that traces a few steps of every epoch.

    A cycle that is cut short is saved, and marked partial. After a resume in mid-epoch, that one epoch counts
    from where it resumed.

    Args:
        skip_first: The steps to skip at the start of each epoch.
        wait: The steps to skip at the start of each cycle.
        warmup: The steps of a cycle that run under torch.profiler and are left out of the trace.
        active: The steps of a cycle that go into its trace.
        repeat: The cycles in each epoch. With 0, they go on until the epoch ends.
        skip_first_wait: If not 0, an epoch's first cycle does not wait.

    Raises:
        ValueError: If a number is negative or no integer, or if `active` is 0.

    Example:
        >>> profiler = Profiler(schedule=cyclic_schedule(skip_first=10, warmup=1, active=4))
    """
    return CyclicSchedule(skip_first, wait, warmup, active, repeat, skip_first_wait)


@dataclass(frozen=True)
class AutoSchedule:
    """Offers a short cycle each time that a stream's steps have doubled. `Pacing` picks among them."""

    budget: float
    FIRST_STEP = 8

    def action_at(self, step: int) -> ProfilerAction:
        if step < self.FIRST_STEP:
            return SKIP
        since_doubling = step - 2 ** (step.bit_length() - 1)
        return (WARMUP, ACTIVE, ACTIVE_AND_SAVE, SKIP)[min(since_doubling, 3)]

    def __call__(self, state: Any) -> ProfilerAction:
        return self.action_at(int(state.timestamp.batch))


def auto_schedule(budget: float = 0.01) -> Schedule:
    """Returns a schedule that can be left on: it traces a few steps now and then, within a budget.

    The first cycle comes once start-up is over, and on a GPU only if the host has time to spare. Another
    comes each time that the steps have doubled, if the budget allows. See docs/tracing.md.

    Args:
        budget: The share of the run that profiling may cost. An ordinary first cycle is not held to it.

    Raises:
        ValueError: If the budget is not above 0 and below 1.

    Example:
        >>> profiler = Profiler(schedule=auto_schedule())
    """
    if not isinstance(budget, Real) or not 0 < budget < 1:
        raise ValueError(f"budget must be a share above 0 and below 1, such as 0.01 for 1%, not {budget!r}")
    return AutoSchedule(float(budget))


DEFAULT_SCHEDULE = auto_schedule()


def as_cyclic(schedule: Schedule) -> CyclicSchedule | None:
    """Returns the numbers of a schedule that starts anew in every epoch, ours or Composer's."""
    if getattr(schedule, "__module__", None) == "composer.profiler.profiler_schedule":
        return CyclicSchedule(**inspect.getclosurevars(schedule).nonlocals)
    return schedule if isinstance(schedule, CyclicSchedule) else None
