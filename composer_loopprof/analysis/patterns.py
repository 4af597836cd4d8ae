"""Shapes in a series of times: spikes, their period and growth, and how they differ from noise."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .streams import Stream

# A busy machine takes the CPU away for some milliseconds at a time. A median above this is not that.
LEAST_MEDIAN_S = 0.003
# Nor is a repeated delay of this length, or a single one of the next.
LEAST_REPEATED_S = 0.03
LEAST_SINGLE_S = 0.3
# So much lost time is worth a finding however small its pieces are.
ENOUGH_S = 5.0
# In a longer run, the neighbours' comings and goings no longer look like a pattern.
LONG_RUN_S = 60.0
_LEAST_SPIKE_S = 0.008
_CHANCE = 1e-4


@dataclass(frozen=True)
class Spikes:
    rows: np.ndarray
    extra: np.ndarray  # seconds over the usual, in each of the rows
    period: int | None


def spikes_in(stream: Stream, seconds: np.ndarray) -> Spikes | None:
    """Finds the steps in which a part took much longer than usual, unless a busy machine could do that."""
    usual, usual_step = seconds[stream.is_usual], stream.median_step_s
    least = max(_LEAST_SPIKE_S, usual_step / 2)
    if usual.max() - usual.min() < least:  # as in most parts, which spares the rest
        return None
    is_judged = stream.is_step & ~stream.is_start_up & ~stream.has_compiled
    extra = np.where(is_judged, seconds - np.median(usual), 0)
    is_slowed = stream.is_traced & ~stream.is_usual
    if is_slowed.any():
        extra[is_slowed] -= max(0.0, np.median(extra[is_slowed]))
    alone = max(LEAST_SINGLE_S, 3 * usual_step)
    # After a cycle our helper saves the trace, and may take a core from the job's next step.
    is_evidence = stream.is_usual & (stream.is_traced | ~stream.follows_traced | (extra >= alone))
    sizes = np.sort(extra[is_evidence & (extra >= least)])
    if not len(sizes):
        return None

    def among(is_spike: np.ndarray) -> Spikes:
        rows = np.flatnonzero(is_spike)
        period = period_of(stream.numbers[rows]) if is_evidence[rows].sum() > 1 else None
        return Spikes(rows, extra[rows].astype(np.float64), period)

    # Noise among small spikes can hide the period of the large ones.
    for size in (least, max(least, 0.7 * np.median(sizes[len(sizes) * 3 // 4 :]))):
        large = among(extra >= size)
        if large.period and 2 * len(large.rows) * large.period > stream.step_count:
            # A smaller spike counts too if it keeps their period, or would count by itself.
            is_due = extra >= max(least, size / 10)
            is_due[is_due] = _keeps_period(stream.numbers, np.flatnonzero(is_due), large.rows, large.period)
            return among((extra >= min(size, alone)) | is_due)
    # A busy machine hits each part of a step in proportion to its length.
    size = max(least, LEAST_REPEATED_S)
    hits = int((sizes >= size).sum())
    steps = stream.times.seconds[stream.is_usual]
    slow_steps = int((steps >= usual_step + size).sum())
    quiet_share = float(np.quantile(usual, 0.25) / max(np.quantile(steps, 0.25), 1e-9))
    if hits >= 3 and _is_beyond_chance(hits, max(hits, slow_steps), max(0.05, quiet_share)):
        return among(extra >= size)
    return among(extra >= alone) if sizes[-1] >= alone else None


def _keeps_period(steps: np.ndarray, rows: np.ndarray, spikes: np.ndarray, period: int) -> np.ndarray:
    """Whether each row's step is a whole number of periods, to within a tenth, from the last spike's."""
    last = spikes[(np.searchsorted(spikes, rows, "right") - 1).clip(0)]
    offset = (steps[rows] - steps[last]) % period
    return np.minimum(offset, period - offset) <= period // 10


def _is_beyond_chance(hits: int, trials: int, share: float) -> bool:
    """Whether so many hits are unlikely at that share, by Chernoff's bound on the binomial distribution."""
    rate = hits / trials
    if rate <= share:
        return False
    divergence = rate * math.log(rate / share)
    if rate < 1:
        divergence += (1 - rate) * math.log((1 - rate) / (1 - share))
    return math.exp(-trials * divergence) < 2 * _CHANCE


def period_of(steps: np.ndarray) -> int | None:
    """The distance that at least three steps keep, to within a tenth. Of many, a quarter may miss it."""
    distances = np.diff(steps)
    distances = distances[distances > 0]  # an evaluation's numbers start again with each pass
    if len(distances) < 2:
        return None
    period = int(np.quantile(distances, 0.5, method="lower"))
    is_regular = np.abs(distances - period) <= period // 10
    return period if period > 1 and (~is_regular).sum() <= (len(distances) - 1) // 4 else None


def levels_of(series: np.ndarray, parts: int, share: float = 0.25) -> np.ndarray:
    """Gives a low quantile of each of the series' equal parts, since whatever disturbs a run only adds."""
    return np.array([np.quantile(part, share, method="lower") for part in np.array_split(series, parts)])


def trend_score(series: np.ndarray) -> float:
    """Spearman's correlation with time, in standard deviations of what a shuffled series would give."""
    series = series[:: len(series) // 10_000 + 1]
    correlation = np.corrcoef(series.argsort(kind="stable"), np.arange(len(series)))[0, 1]
    return float(correlation * math.sqrt(len(series) - 1))


def is_gradual(levels: np.ndarray) -> bool:
    """Whether growth is spread over the run: one part may stand still, and none falls."""
    tenth = (levels[-1] - levels[0]) / 10
    changes = sorted(later - earlier for earlier, later in pairwise(levels))
    return bool(tenth > 0 and changes[0] > -tenth and changes[1] >= tenth)
