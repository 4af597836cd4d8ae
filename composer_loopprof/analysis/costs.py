"""A stream's time, cut into parts that do not overlap, so that one cause gives one finding."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..words import PHASES
from .streams import Stream

# A smaller part of a stream can give no finding, so its series is not kept.
_LEAST_SHARE = 0.01
_DATA = PHASES.index("data")


@dataclass
class Cost:
    """The seconds in each row of one callback, or of the rest of a phase."""

    stream: Stream
    name: str
    phase: str
    seconds: np.ndarray
    # A callback's most costly event. None for a phase.
    event: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} at {self.event}" if self.event else self.name

    @cached_property
    def usual(self) -> np.ndarray:
        return self.seconds[self.stream.is_usual].astype(np.float64)

    @cached_property
    def median_s(self) -> float:
        return float(np.median(self.usual))

    @cached_property
    def between(self) -> np.ndarray:
        """Its stretches between steps, with those of start-up cut down to the others' size."""
        is_mine = ~self.stream.is_step & (self.seconds > 0)
        longest = self.seconds[is_mine & ~self.stream.is_start_up].max(initial=0)
        return np.minimum(self.seconds[is_mine], longest, dtype=np.float64)

    @property
    def total_s(self) -> float:
        """As if every step had been a usual one."""
        return float(self.usual.mean() * self.stream.step_count + self.between.sum())

    def quantile(self, share: float) -> float:
        return float(np.quantile(self.usual, share))


def callback_costs(stream: Stream) -> Iterator[Cost]:
    """One for each callback. The time in which it only waited for the GPU's queued work is left out."""
    by_name = defaultdict(list)
    for index, account in enumerate(stream.record.accounts):
        if account.kind == "callback":
            by_name[account.name, account.phase].append(index)
    for (name, phase), accounts in by_name.items():
        seconds, by_event = np.zeros(len(stream.rows), np.float32), {}
        for calls in filter(None, map(stream.calls_of, accounts)):
            seconds += stream.per_row(calls)
            by_event[calls.account.event] = calls.seconds.sum()
        if by_event:
            if stream.paced is not stream.phases:
                seconds *= np.minimum(1, stream.paced[:, phase] / np.maximum(stream.phases[:, phase], 1e-9))
            yield Cost(stream, name, PHASES[phase], seconds, max(by_event, key=by_event.__getitem__))


def costs_of(stream: Stream, collecting: np.ndarray) -> list[Cost]:
    """All but the profiler's own time and the garbage collections, whose seconds are `collecting`."""
    least = _LEAST_SHARE * stream.steady_s
    phases = {name: stream.paced[:, index].copy() for index, name in enumerate(PHASES) if name != "profiler"}
    # Data wait is lost only once the GPU has run out of queued work.
    phases["data"] = np.minimum(phases["data"], stream.phases[:, _DATA])
    costs = []
    for cost in callback_costs(stream):
        if cost.phase in phases.keys() - {"checkpoint"} and cost.seconds.sum() >= least:
            phases[cost.phase] -= cost.seconds
            costs.append(cost)
    costs += [Cost(stream, name, name, seconds) for name, seconds in phases.items() if seconds.sum() >= least]
    _take_out(collecting, costs, stream)
    return costs


def _take_out(collecting: np.ndarray, costs: list[Cost], stream: Stream) -> None:
    """The record does not say what a collection interrupted: it is the part that is longer by as much."""
    rows = np.flatnonzero(collecting)
    if not len(rows) or not costs:
        return
    pauses, is_calm = collecting[rows], stream.is_usual & (collecting == 0)
    best, host = np.full(len(rows), np.inf), np.zeros(len(rows), int)
    for index, cost in enumerate(costs):
        level = np.median(cost.seconds[is_calm]) if is_calm.any() else 0
        seconds = cost.seconds[rows]
        misfit = np.abs(seconds - level * stream.is_step[rows] - pauses) + pauses * (seconds < 0.99 * pauses)
        host[misfit < best] = index
        best = np.minimum(best, misfit)
    for index, cost in enumerate(costs):
        mine = rows[host == index]
        cost.seconds[mine] = np.maximum(0, cost.seconds[mine] - collecting[mine])


def rare_share(stream: Stream, phase: str) -> float:
    """What happens in fewer of the steps is rare. N workers that fall behind make every Nth step wait."""
    workers = stream.loader.get("num_workers", 0) if phase == "data" else 0
    return min(0.15, 0.7 / max(workers, 1))


def split_epoch_starts(data: Cost) -> tuple[np.ndarray, Cost]:
    """The extra wait at the start of each pass after start-up, and the data wait without it."""
    stream = data.stream
    firsts = np.flatnonzero(stream.is_first)
    others = data.seconds[stream.is_usual & ~stream.is_first]
    if not len(firsts) or not len(others):
        return np.zeros(0), data
    rest = np.where(stream.is_step, data.seconds, 0)
    long_wait = np.quantile(others, 1 - rare_share(stream, "data"))
    extra = np.where(rest[firsts] > 2 * long_wait, rest[firsts] - others.mean(), 0).clip(0)
    rest[firsts] -= extra
    # Stopping the last pass's workers and starting this one's both come before its first step.
    between = np.flatnonzero(~stream.is_step)
    extra += np.bincount(np.searchsorted(firsts, between), data.seconds[between], len(firsts) + 1)[:-1]
    is_later = ~np.isin(firsts, stream.attempts_first_steps)
    return extra[is_later], Cost(stream, data.name, data.phase, rest)
