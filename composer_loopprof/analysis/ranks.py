"""How late each rank was, step by step. Only durations are compared, so the clocks need not agree.

A collective makes every rank's step equally long: what one rank loses in its own work, the others lose
in waiting. So the time in which ranks may be waiting is set aside, and the rest is compared between them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..phases import PHASES
from ..text import ranges
from .patterns import LEAST_MEDIAN_S
from .streams import Stream

# Ranks times steps. Of a larger run, the last steps are compared.
MOST_CELLS = 2_000_000
_LEAST_STEPS = 4
_RANGES_LISTED = 16
_NEVER_WAITS = ("data", "to_device", "loss")
OFTEN_WAITS = ("other", "forward", "backward")
# From the phase least likely to hold a collective to the most.
_ORDER = (*_NEVER_WAITS, "callbacks", "optimizer", "metrics", *OFTEN_WAITS)
_PROFILER = PHASES.index("profiler")


@dataclass(frozen=True)
class RankSteps:
    ranks: list[int]
    steps: np.ndarray  # step numbers
    # Ranks by steps: the seconds by which a rank was later than its peers. NaN where it has no such step.
    lateness: np.ndarray
    # By rank, the means over its usual steps of a step's time and of its lateness.
    paces: dict[int, "Pace"]


class Pace(NamedTuple):
    step_s: float
    late_s: float


class Peers:
    """Every rank's times in the steps of one stream. Time between steps counts for the step after it."""

    def __init__(self, stream: Stream, ranks: list[int]) -> None:
        self.stream, self.ranks = stream, ranks
        keys, steps = _keys(stream), np.flatnonzero(stream.is_step)
        # Of a step that a resume repeated, the last.
        _, from_the_end = np.unique(keys[::-1], return_index=True)
        chosen = np.sort(len(keys) - 1 - from_the_end)[-max(100, MOST_CELLS // len(ranks)) :]
        self.rows, self._keys = steps[chosen], keys[chosen]
        self.is_cut = len(chosen) < len(from_the_end)
        shape = (len(ranks), len(self.rows))
        self.seconds = {phase: np.zeros(shape, np.float32) for phase in _ORDER}
        self.is_present = np.zeros(shape, bool)
        # A step that is unusual on one rank, as when that traces or compiles, is slow on all.
        self.is_disturbed = np.zeros(len(self.rows), bool)
        self.nodes = [""] * len(ranks)

    def add(self, index: int, stream: Stream) -> None:
        if not stream.step_count:
            return
        keys, steps = _keys(stream), np.flatnonzero(stream.is_step)
        order = np.argsort(keys, kind="stable")
        own = order[np.searchsorted(keys, self._keys, "right", order) - 1]
        self.is_present[index] = is_present = keys[own] == self._keys
        own = own[is_present]
        rows, firsts = slice(steps[-1] + 1), np.r_[0, steps[:-1] + 1]
        with_gaps = np.transpose([np.add.reduceat(one[rows], firsts)[own] for one in stream.times.phases.T])
        for phase, seconds in self.seconds.items():
            seconds[index, is_present] = with_gaps[:, PHASES.index(phase)]
        was_saving = with_gaps[:, _PROFILER] > 0.1 * with_gaps.sum(axis=1)
        self.is_disturbed[is_present] |= ~stream.is_usual[steps[own]] | was_saving
        self.nodes[index] = stream.record.header.node

    @cached_property
    def is_usual(self) -> np.ndarray:
        is_usual = ~self.stream.is_start_up[self.rows] & (self.is_present.sum(axis=0) > 1)
        return is_usual & ~self.is_disturbed if (is_usual & ~self.is_disturbed).any() else is_usual

    def level(self, phase: str) -> np.ndarray:
        """What the phase takes on the middle rank in each step; of two middle ranks, on the faster."""
        ordered = np.sort(np.where(self.is_present, self.seconds[phase], np.inf), axis=0)
        return ordered[(self.is_present.sum(axis=0) - 1) // 2, np.arange(len(self.rows))]

    @cached_property
    def lateness(self) -> dict[str, np.ndarray]:
        """By phase, the seconds by which each rank's own work took longer than the middle rank's."""
        # Without a timed backward, DDP's collectives are in `other`.
        other_waits = self.stream.record.header.collectives_in_other or not self.seconds["backward"].any()
        set_aside = {"backward": True, "other": other_waits, "data": self.stream.loader.get("dispatched")}
        lateness, so_far = {}, np.zeros(self.is_present.shape, np.float32)
        for phase, seconds in self.seconds.items():
            if set_aside.get(phase) or not seconds.any():
                continue
            excess = np.where(self.is_present, seconds - self.level(phase), 0)
            if phase not in _NEVER_WAITS:
                excess[_may_be_waiting(excess, so_far)] = 0
            lateness[phase] = excess
            so_far += excess.clip(0)
        return lateness

    @property
    def can_be_compared(self) -> bool:
        return bool(self.is_usual.sum() >= _LEAST_STEPS)

    def rank_steps(self) -> RankSteps:
        total = np.where(self.is_present, np.float32(0), np.float32(np.nan))
        for seconds in self.lateness.values():
            total += seconds.clip(0)
        counts = (is_counted := self.is_present & self.is_usual).sum(axis=1)
        steps_s = sum(seconds.sum(axis=1, where=is_counted) for seconds in self.seconds.values())
        means = np.transpose([steps_s, total.sum(axis=1, where=is_counted)]) / counts.clip(1)[:, None]
        paces = {rank: Pace(*means[at].tolist()) for at, rank in enumerate(self.ranks) if counts[at]}
        return RankSteps(self.ranks, self.stream.numbers[self.rows], total, paces)


def _may_be_waiting(excess: np.ndarray, lateness: np.ndarray) -> np.ndarray:
    """Marks excess that may be waiting: a rank can wait as long as it was ahead, in this step or the last."""
    ahead = lateness.max(axis=0) - lateness
    ahead[:, 1:] = np.maximum(ahead[:, 1:], ahead[:, :-1])
    own, explained = (np.quantile(seconds, 0.25, axis=1, keepdims=True) for seconds in (excess, ahead))
    is_always_late = own > np.maximum(LEAST_MEDIAN_S, 1.5 * explained)
    return (excess > 0) & (excess < 1.5 * ahead) & ~is_always_late


def _keys(stream: Stream) -> np.ndarray:
    """Identifies each step by epoch and number, as an evaluation's numbers start again with each pass."""
    return ((stream.rows["epoch"].astype(np.int64) << 40) + stream.numbers)[stream.is_step]


def peers_of(shown: list[Stream], ranks: list[int], streams: Iterable[list[Stream]]) -> dict[str, Peers]:
    """Lines up all ranks' steps. `streams` gives each rank's in turn, so that one record is in memory."""
    peers = {stream.name: Peers(stream, ranks) for stream in shown if stream.step_count}
    for index, of_rank in enumerate(streams):
        for stream in of_rank:
            if stream.name in peers:
                peers[stream.name].add(index, stream)
    return {name: one for name, one in peers.items() if one.is_present.any(axis=1).sum() > 1}


def name_ranks(ranks: list[int]) -> str:
    """`rank 3` or `ranks 0-3, 7`. A long list is cut short, and gives its length."""
    parts = ranges(ranks).split(", ")
    rest = f", ... ({len(ranks):,} in all)" if len(parts) > _RANGES_LISTED else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(parts[:_RANGES_LISTED])}{rest}"
