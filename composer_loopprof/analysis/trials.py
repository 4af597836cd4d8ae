"""Judging a fix from a few short runs with it and without it: the gain with its interval, and the loss.

The unit is a run, since the steps of one process share its luck with cores, memory and neighbours.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from .report import Fix
from .streams import Stream

FASTER, NO_GAIN, CHANGES_THE_LOSS, FAILED = "faster", "no gain", "changes the loss", "failed"
# The rounds after which a trial may be called faster.
LOOKS = (2, 3, 4, 6, 8)
# The chance that any interval misses its truth, over all tries and looks.
_RISK = 0.05
# A smaller gain is not worth an edit.
LEAST_SPEEDUP = 1.03
_BLOCKS = 4
# In spreads of the baseline's loss. A difference of this share of the loss is rounding.
_NEAR, _FAR, _ROUNDING = 3.0, 12.0, 0.02


class TrialRow(TypedDict):
    fixes: list[Fix]
    step_s: float | None
    speedup: float | None
    interval: list[float] | None
    expected_step_s: float | None
    verdict: str
    reason: str | None
    runs: int
    start_up_s: float | None  # more than the baseline's
    pays_off_at_step: int | None


class Best(TypedDict):
    fixes: list[Fix]
    speedup: float
    lines: list[str]


class Tuning(TypedDict):
    """What `loopprof tune` found. docs/tune.md describes each key."""

    step_s: float | None
    trials: list[TrialRow]
    best: Best | None
    not_tried: list[str]
    stopped: str | None
    folder: str


@dataclass(frozen=True)
class Measurement:
    """One short run."""

    step_s: float
    # The variance of the logarithm of `step_s`, as far as the run's own steps show it.
    variance: float
    start_up_s: float  # what its first steps and its compiles took beyond usual steps
    losses: Sequence[float]

    @classmethod
    def of(cls, stream: Stream, losses: Sequence[float], prefetched: int) -> "Measurement":
        """Leaves out the first fifth of the steps, and those whose batches were loaded during start-up."""
        steps, seconds = np.flatnonzero(stream.is_step), stream.without_profiler
        first = steps[min(max(len(steps) // 5, prefetched + 1), len(steps) // 2)]
        is_timed = (np.arange(len(seconds)) >= first) & stream.is_usual
        if not is_timed.any():
            is_timed = stream.is_usual
        between_s = (
            seconds[first : steps[-1]][~stream.is_step[first : steps[-1]]].sum() / (steps >= first).sum()
        )
        timed = seconds[is_timed].astype(np.float64) + between_s
        blocks = [math.log(block.mean()) for block in np.array_split(timed, min(_BLOCKS, len(timed)))]
        variance = float(np.var(blocks, ddof=1)) / len(blocks) if len(blocks) > 1 else 0.0
        step_s = float(timed.mean())
        return cls(step_s, variance, max(0.0, float(seconds.sum()) - len(steps) * step_s), losses)


class Gain(NamedTuple):
    """The logarithm of a speed-up, and half the width of its interval."""

    value: float = 0.0
    margin: float = 0.0

    def after(self, earlier: "Gain") -> "Gain":
        return Gain(self.value + earlier.value, math.hypot(self.margin, earlier.margin))

    @property
    def speedup(self) -> float:
        return math.exp(self.value)

    @property
    def interval(self) -> list[float] | None:
        ends = (self.value - self.margin, self.value + self.margin)
        return list(map(math.exp, ends)) if math.isfinite(self.margin) else None

    @property
    def is_proved(self) -> bool:
        return self.value > self.margin and self.speedup >= LEAST_SPEEDUP

    def is_hopeless(self, rounds: int) -> bool:
        """Giving up early claims nothing, so it needs no proof. Later rounds ask for more promise."""
        hoped = math.log(LEAST_SPEEDUP)
        if rounds <= LOOKS[0]:
            return self.value + self.margin < hoped or self.value < -hoped
        last_margin = self.margin * math.sqrt(rounds / LOOKS[-1])
        return self.value < max(hoped, last_margin / 2 if rounds >= LOOKS[2] else 0)


Runs = Sequence[Measurement]


def gain_of(trial: Runs, baseline: Runs, all_runs: Sequence[Runs], tries: int) -> Gain:
    """Gives Student's interval, widened by Bonferroni's rule for the tries and the looks.

    Args:
        trial: The runs with the fix.
        baseline: The runs that they alternated with.
        all_runs: Each set of like runs so far. Together they tell the machine's noise better than these two.
        tries: How many sets of fixes have been tried.
    """
    value = float(_logarithms(baseline).mean() - _logarithms(trial).mean())
    if min(len(trial), len(baseline)) < 2:
        return Gain(value, math.inf)
    (pooled, degrees), (own, _) = _variance(all_runs), _variance([trial, baseline])
    # A few runs may agree by luck, but they cannot be steadier than their own steps.
    variance = max(pooled, own, float(np.mean([run.variance for run in (*trial, *baseline)])))
    error = math.sqrt(variance * (1 / len(trial) + 1 / len(baseline)))
    risk = _RISK / (tries * len(LOOKS))
    if (rounds := len(trial)) < LOOKS[2]:
        return Gain(value, error * student_limit(risk, degrees))
    # Differences within a round are free of a slow drift, but need more rounds. The two share the risk.
    paired = float((_logarithms(baseline) - _logarithms(trial)).std(ddof=1)) / math.sqrt(rounds)
    margins = error * student_limit(risk / 2, degrees), paired * student_limit(risk / 2, rounds - 1)
    return Gain(value, min(margins))


def _logarithms(runs: Runs) -> np.ndarray:
    return np.log([run.step_s for run in runs])


def _variance(sets: Sequence[Runs]) -> tuple[float, int]:
    """Gives the variance between like runs, and its degrees of freedom."""
    sets = [runs for runs in sets if runs]
    degrees = sum(len(runs) - 1 for runs in sets)
    return sum(float(_logarithms(runs).var()) * len(runs) for runs in sets) / degrees, degrees


def student_limit(risk: float, degrees: int) -> float:
    """Gives the size that Student's t exceeds with this chance."""
    # As t = sqrt(degrees) * tan(angle), the angle's density is a power of its cosine.
    edges = np.linspace(0, math.pi / 2, 4001)
    within = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(1 - risk, within / within[-1], edges))


class LossChange(NamedTuple):
    spreads: float  # how far the trial's loss is from the baseline's, in the third where that is furthest
    baseline: float
    trial: float

    @property
    def is_within_spread(self) -> bool:
        return self.spreads <= _NEAR

    def is_certain(self, rounds: int) -> bool:
        """Two or three runs may understate the spread, so a near miss gets more of them."""
        return self.spreads > (_NEAR if rounds >= LOOKS[2] else _FAR)


def loss_change(trial: Sequence[Sequence[float]], baseline: Sequence[Sequence[float]]) -> LossChange | None:
    """Compares the mean loss of the runs in each third of their steps. Gives None if there are no losses."""
    if (length := min(map(len, (*trial, *baseline)))) < 6:
        return None
    tried, usual = (np.array([losses[:length] for losses in side]) for side in (trial, baseline))
    is_known = np.isfinite(usual).all(axis=0)  # fp16 may overflow now and then
    if is_known.sum() < 6:
        return None
    tried, usual = tried[:, is_known], usual[:, is_known]
    if not np.isfinite(tried).all():
        return LossChange(math.inf, float(usual.mean()), math.nan)
    changes, rounding = [], _ROUNDING * float(np.abs(usual).mean())
    for one, other in zip(np.array_split(tried, 3, axis=1), np.array_split(usual, 3, axis=1), strict=True):
        between_runs = other.mean(axis=1).std(ddof=1) if len(other) > 1 else 0.0
        # A fix may reorder the batches, which the runs of a seeded script all have in one order.
        between_batches = np.diff(other).std() / math.sqrt(2 * other.shape[1])
        distance = max(0.0, abs(one.mean() - other.mean()) - rounding)
        spreads = distance / max(between_runs, between_batches, 1e-30)
        changes.append(LossChange(float(spreads), float(other.mean()), float(one.mean())))
    return max(changes)
