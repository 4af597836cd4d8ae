"""A GPU whose own state costs time: an allocator that runs short, or a clock that drops."""

import math
from collections.abc import Iterator

import numpy as np

from ...store.schema import ALLOCATOR_RETRIES, COUNTERS
from ...text import counted, duration
from ..report import Fix
from ..streams import Stream
from .base import Claim, Context, Finding, Side

# An idle GPU lowers its clock too, and that costs nothing.
BUSY_PERCENT = 70
LOW_CLOCK = 0.9
_LEAST_COMPARED = 3

RETRY_ADVICE = (
    "Memory is nearly full or in fragments. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, keep "
    "shapes fixed, or use a smaller batch."
)
THROTTLE_ADVICE = (
    "The card is held back by heat or by a power limit. `nvidia-smi -q -d PERFORMANCE` says which. Check its "
    "cooling and its limit, or move the job to another node."
)


def allocator_retries(context: Context) -> Iterator[Finding]:
    """Finds steps that are slow because the allocator had to free its cache and try again."""
    for stream in context.streams:
        if (retries := stream.quantity(ALLOCATOR_RETRIES)) is None:
            continue
        affected, others = stream.is_usual & (retries > 0), stream.is_usual & (retries == 0)
        if not affected.any():
            continue
        evidence = (
            f"In {stream.name}, the GPU's allocator runs out of memory, frees its cache and tries again in "
            f"{affected.sum():,} of {counted(int(stream.is_usual.sum()), 'step')}"
        )
        title = "The GPU's allocator retries"
        if others.sum() < _LEAST_COMPARED:
            evidence += ". Each retry waits for the GPU, and too few steps are free of them to tell the cost"
            claim = Claim(stream, None)
        elif context.matters(seconds := _extra_s(stream.times.seconds, affected, others)):
            evidence += f", which take {duration(seconds / affected.sum())} longer"
            claim = _claim(context, stream, seconds, (affected, others), Side.HOST)
        else:
            continue
        fix = Fix(id="expandable_segments", value=True)
        yield Finding("stalls", title, "allocator", claim, evidence, RETRY_ADVICE, fix=fix)


def throttled_clock(context: Context) -> Iterator[Finding]:
    """Finds steps that are slow while a busy GPU runs well below the clock that it has at other times."""
    for stream in context.streams:
        megahertz = _at_each_row(stream, ("gpu", "clock_mhz"))
        is_busy = stream.is_usual & (_at_each_row(stream, ("gpu", "utilization_percent")) >= BUSY_PERCENT)
        if (is_busy := is_busy & (megahertz > 0)).sum() < 2 * _LEAST_COMPARED:
            continue
        # Not the very highest: a card boosts for a moment before it settles.
        full = np.quantile(megahertz[is_busy], 0.95)
        affected, others = is_busy & (megahertz < LOW_CLOCK * full), is_busy & (megahertz >= LOW_CLOCK * full)
        if min(affected.sum(), others.sum()) < _LEAST_COMPARED:
            continue
        # Steps that grow by more than the clock falls have another cause as well.
        explicable_s = (stream.times.seconds[affected] * (1 - megahertz[affected] / full)).sum()
        if context.matters(seconds := min(_extra_s(stream.times.seconds, affected, others), explicable_s)):
            evidence = (
                f"In {stream.name}, the busy GPU's clock falls from {full:,.0f} MHz to "
                f"{np.median(megahertz[affected]):,.0f} MHz in {counted(int(affected.sum()), 'step')}, which "
                f"take {duration(seconds / affected.sum())} longer"
            )
            claim = _claim(context, stream, seconds, (affected, others), Side.GPU)
            yield Finding("slowdown", "The GPU is throttled", "GPU clock", claim, evidence, THROTTLE_ADVICE)


def _extra_s(seconds: np.ndarray, affected: np.ndarray, others: np.ndarray) -> float:
    """Gives how much longer the affected rows take in all than as many of the others."""
    return max(0.0, float((seconds[affected] - np.median(seconds[others])).sum(dtype=np.float64)))


def _claim(
    context: Context, stream: Stream, seconds: float, rows: tuple[np.ndarray, np.ndarray], side: Side
) -> Claim:
    """Spreads seconds over the parts, by how much longer each is in the first rows than in the others."""
    extra = {cost: _extra_s(cost.seconds, *rows) for cost in context.parts_of(stream)}
    scale = seconds / max(seconds, sum(extra.values()))
    spread = {cost: scale * extra_s for cost, extra_s in extra.items()}
    return Claim(stream, seconds, None, spread, side, within_s=math.inf)


def _at_each_row(stream: Stream, counter: tuple[str, str]) -> np.ndarray:
    """Gives a counter's value in the middle of each row, or 0 if it was never read."""
    samples = stream.record.counters[stream.record.counters["counter"] == COUNTERS.index(counter)]
    if not len(samples):
        return np.zeros(len(stream.rows))
    return np.interp(stream.rows["start"] + stream.host.seconds / 2, samples["time"], samples["value"])
