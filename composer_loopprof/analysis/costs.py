"""A stream's time, cut into parts that do not overlap, so that one cause gives one finding."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..phases import PHASES
from ..text import counted, duration
from ..traces.digest import Digest
from .patterns import ENOUGH_S, LEAST_MEDIAN_S, LEAST_REPEATED_S, Spikes, spikes_in
from .streams import Stream

# A smaller part of a stream can give no finding, so its series is not kept.
_LEAST_SHARE = 0.01


@dataclass(eq=False)
class Cost:
    """The seconds in each row of one part of a stream."""

    stream: Stream
    # callback, checkpoint, epoch_start, the kind of a label that overlaps phases, or phase for the rest.
    kind: str
    name: str
    phase: str
    seconds: np.ndarray
    # A callback's most costly event. None for a phase.
    event: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} at {self.event}" if self.event else self.name

    @property
    def usual(self) -> np.ndarray:
        return self.seconds[self.stream.is_usual].astype(np.float64)

    @cached_property
    def measured_s(self) -> float:
        return float(self.seconds.sum(dtype=np.float64))

    def holds(self, place: tuple[str, ...]) -> bool:
        """Tells whether a trace's phase, with the callbacks and markers inside it, lies in this part."""
        is_named = self.kind == "phase" or any(name.startswith(f"{self.name}.") for name in place[1:])
        return place[0] == self.phase and is_named

    @cached_property
    def spikes(self) -> Spikes | None:
        return spikes_in(self.stream, self.seconds)

    @cached_property
    def between(self) -> np.ndarray:
        """Its stretches between steps, with those of start-up cut down to the others' size."""
        is_mine = ~self.stream.is_step & (self.seconds > 0)
        longest = self.seconds[is_mine & ~self.stream.is_start_up].max(initial=0)
        return np.minimum(self.seconds[is_mine], longest, dtype=np.float64)

    @cached_property
    def total_s(self) -> float:
        """Its time without what start-up and tracing added. Never more than was measured."""
        return self.stream.in_steps_s(self.seconds) + float(self.between.sum())

    @property
    def has_frequent_spikes(self) -> bool:
        """Whether it has spikes in so many steps that they are its usual cost, and not stalls."""
        if self.spikes is None or len(self.spikes.rows) < 3:
            return False
        share = (
            1 / self.spikes.period if self.spikes.period else len(self.spikes.rows) / self.stream.step_count
        )
        return share >= self.rare_share

    @property
    def rare_share(self) -> float:
        """What happens in fewer of the steps is rare. N workers that fall behind make every Nth step wait."""
        workers = self.stream.loader.get("num_workers", 0) if self.phase == "data" else 0
        return min(0.15, 0.7 / max(workers, 1))

    @cached_property
    def steady_s(self) -> float:
        """Its time in steps without the rare spikes, or 0 if a busy machine could account for it."""
        usual = self.seconds[self.stream.is_usual]
        typical = np.quantile(usual, 0.5 if len(usual) >= 30 else 0.25)
        high = np.quantile(usual, 1 - self.rare_share)
        seconds = self.stream.in_steps_s(np.minimum(self.seconds, high))
        is_large = typical >= LEAST_MEDIAN_S or high >= LEAST_REPEATED_S or seconds >= ENOUGH_S
        return seconds if is_large or self.has_frequent_spikes else 0.0

    def describe_uneven(self, purpose: str = "") -> str | None:
        """Says how long it takes in which steps. Gives None if one mean describes them all."""
        usual = self.usual
        if np.median(usual) >= 0.75 * usual.mean():
            return None
        is_long = usual > usual.mean()
        long, short = duration(usual[is_long].mean()), duration(usual[~is_long].mean())
        steps = f"{is_long.sum():,} of {counted(len(is_long), 'usual step')}"
        return f"{long}{purpose} in {steps}, and {short} in the others"


def callback_costs(stream: Stream, least_s: float = 0.0) -> Iterator[Cost]:
    """Gives a part for each callback that takes at least so long.

    On a GPU its kernels count, and its wait for earlier ones does not.
    """
    by_name = defaultdict(list)
    for index, label in enumerate(stream.record.labels):
        if label.kind == "callback":
            by_name[label.name, label.phase].append(index)
    for (name, phase), labels in by_name.items():
        tables = (stream.record.calls[label] for label in labels if label in stream.record.calls)
        if not stream.is_on_device and sum(table["seconds"].sum() for table in tables) < least_s:
            continue  # short even with all streams' calls, which are quick to add up
        seconds, by_event = np.zeros(len(stream.rows), np.float32), {}
        for calls in filter(None, map(stream.callback_calls, labels)):
            seconds += stream.per_row(calls)
            by_event[calls.label.event] = calls.seconds.sum(dtype=np.float64)
        if by_event and seconds.sum() >= least_s:
            yield Cost(
                stream, "callback", name, PHASES[phase], seconds, max(by_event, key=by_event.__getitem__)
            )


def costs_of(stream: Stream, digest: Digest) -> list[Cost]:
    """Cuts all of a stream's time but the profiler's own into parts."""
    least = _LEAST_SHARE * stream.steady_s
    costs = [cost for cost in callback_costs(stream, least) if cost.phase not in ("checkpoint", "profiler")]
    callbacks = costs.copy()
    for name in (name for name in PHASES if name != "profiler"):
        seconds = stream.own_seconds(name)
        if name == "data" and stream.is_on_device:
            # Data wait is lost only once the GPU has run out of queued work, the loader's own included.
            idle = (seconds - stream.is_step * _loader_kernels_s(digest)).clip(0)
            seconds = np.minimum(idle, stream.host.phase("data"))
        for callback in (cost for cost in callbacks if cost.phase == name):
            seconds -= callback.seconds
        if seconds.sum() >= least:
            costs.append(Cost(stream, "checkpoint" if name == "checkpoint" else "phase", name, name, seconds))
    pauses = []
    for index, label in enumerate(stream.record.labels):
        if label.overlaps and (calls := stream.calls_of(index)):
            seconds = _take_out(stream.per_row(calls), costs, stream)
            pauses.append(Cost(stream, label.kind, label.name, "", seconds))
    if data := next((cost for cost in costs if (cost.kind, cost.phase) == ("phase", "data")), None):
        waits = np.zeros(len(stream.rows))  # takes memory only where it is written
        waits[stream.is_first], data.seconds = split_epoch_starts(data)
        pauses.append(Cost(stream, "epoch_start", "data", "data", waits))
    return costs + pauses


def _loader_kernels_s(digest: Digest) -> float:
    """Gives the time in a traced step of the kernels that the loader launches, as for batch transforms."""
    return sum(row.self_s for row in digest.kernels if row.place[0] == "data") / (digest.steps or 1)


def _take_out(pauses: np.ndarray, costs: list[Cost], stream: Stream) -> np.ndarray:
    """Takes each row's `pauses` out of the parts that they interrupted, and returns what it took.

    The record does not say which part that was: it is the one that is longer than usual by as much.
    """
    taken, rows = np.zeros(len(pauses)), np.flatnonzero(pauses)
    if not len(rows) or not costs:
        return taken
    is_calm, wanted = stream.is_usual & (pauses == 0), pauses[rows]
    if stream.is_on_device and is_calm.any():  # queued work covers a pause of the host's
        usual_s = np.median(stream.times.seconds[is_calm]) * stream.is_step[rows]
        wanted = np.minimum(wanted, (stream.times.seconds[rows] - usual_s).clip(0))
    levels = np.array([np.median(cost.seconds[is_calm]) if is_calm.any() else 0 for cost in costs])
    seconds = np.array([cost.seconds[rows] for cost in costs]).clip(0)
    excess = seconds - np.outer(levels, stream.is_step[rows])
    best_fit = (np.abs(excess - wanted) + wanted * (seconds < 0.99 * wanted)).argmin(axis=0)
    is_best = np.arange(len(costs))[:, None] == best_fit
    # Several pauses in one row may lie in several parts.
    for available in (np.where(is_best, seconds, 0), np.where(is_best, 0, excess.clip(0))):
        for cost, limit in zip(costs, available, strict=True):
            part = np.minimum(wanted - taken[rows], limit)
            cost.seconds[rows] -= part
            taken[rows] += part
    return taken


def split_epoch_starts(data: Cost) -> tuple[np.ndarray, np.ndarray]:
    """Splits the data wait into the extra wait at the start of each pass, and each row's rest.

    An attempt's first pass starts up, so its wait is cut down to the mean of the later ones.
    """
    stream = data.stream
    firsts = np.flatnonzero(stream.is_first)
    rest = np.where(stream.is_step, data.seconds, 0)
    others = data.seconds[stream.is_usual & ~stream.is_first]
    if len(others):
        long_wait = np.quantile(others, 1 - data.rare_share)
        extra = np.where(rest[firsts] > 2 * long_wait, rest[firsts] - others.mean(), 0).clip(0)
    else:  # each pass has one step, so only the loader's settings tell what it waits for
        extra = rest[firsts] if stream.restarts_workers else np.zeros(len(firsts))
    rest[firsts] -= extra
    # Stopping the last pass's workers and starting this one's both come before its first step.
    between = np.flatnonzero(~stream.is_step)
    extra = extra + np.bincount(np.searchsorted(firsts, between), data.seconds[between], len(firsts) + 1)[:-1]
    is_later = ~np.isin(firsts, stream.attempts_first_steps)
    extra[~is_later] = extra[~is_later].clip(0, extra[is_later].mean() if is_later.any() else 0)
    return extra, rest
