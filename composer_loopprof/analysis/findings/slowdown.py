"""Parts of a step that take longer as the run goes on."""

from collections.abc import Iterator

import numpy as np

from ...text import counted, duration, phase_name
from ..costs import Cost
from ..patterns import (
    ENOUGH_S,
    LEAST_MEDIAN_S,
    LEAST_REPEATED_S,
    LONG_RUN_S,
    is_gradual,
    levels_of,
    trend_score,
)
from ..streams import Stream
from .base import Claim, Context, Finding

# From the first fifth of the steps to the last.
GROWTH = 0.3
LEAST_STEPS = 15
# In standard deviations from no trend.
LEAST_TREND = 3.5
LEAST_PASSES = 4
_FIRST_STEPS = 5

PAUSES_ADVICE = (
    "Look for a metric that is never reset, or a list of outputs or a history that is gone through whole "
    "after each epoch or evaluation."
)


def slowdown(context: Context) -> Iterator[Finding]:
    """Finds phases and callbacks whose time in a step grows."""
    for cost in context.costs("phase", "callback"):
        if cost.stream.is_usual.sum() < LEAST_STEPS or not _grows(cost, context.run_s >= LONG_RUN_S):
            continue
        seconds, first, last = _growth(cost)
        if context.matters(seconds):
            evidence = (
                f"In {cost.stream.name}, {phase_name(cost.label)} grows from {duration(first)} to "
                f"{duration(last)} a step over {counted(cost.stream.step_count, 'step')}"
            )
            stream, rows = cost.stream, np.arange(len(cost.seconds))
            early, late = np.quantile(rows[stream.is_usual], [0.3, 0.5])
            later, first_ones = stream.is_usual & (rows >= late), stream.is_usual & (rows <= early)
            claim = Claim(stream, seconds, cost, rows=later, calm_rows=first_ones)
            title, advice = "Steps get slower", _advice(cost.phase)
            yield Finding("slowdown", title, cost.phase, claim, evidence, advice, _growing_work(stream))


def growing_pauses(context: Context) -> Iterator[Finding]:
    """Finds work between steps that takes longer each time, as a metric does that is never reset."""
    for cost in context.costs("phase", "callback"):
        stream = cost.stream
        rows = np.flatnonzero(~stream.is_step & ~stream.is_start_up)
        passes = np.flatnonzero(stream.is_first).searchsorted(rows, "right")
        pauses = np.bincount(passes, cost.seconds[rows])[1:]
        if len(pauses) < LEAST_PASSES:
            continue
        levels = levels_of(pauses, LEAST_PASSES, 0.5)
        is_steady = is_gradual(levels) and trend_score(pauses) >= 0.8 * min(
            LEAST_TREND, (len(pauses) - 1) ** 0.5
        )
        if not is_steady or levels[-1] < max(2 * levels[0], levels[0] + LEAST_REPEATED_S):
            continue
        later = pauses[1:]  # the first also imports and warms up
        first = min(pauses[0], _level_at_start(1 + np.arange(len(later)), later, LEAST_PASSES - 1, 0.5))
        if context.matters(seconds := (later - first).clip(0).sum()):
            evidence = (
                f"In {stream.name}, {phase_name(cost.label)} takes longer after each pass: "
                f"{duration(first)} at first, and {duration(levels[-1])} after {counted(len(pauses), 'pass')}"
            )
            late = np.isin(np.arange(len(cost.seconds)), rows[2 * passes > len(pauses)])
            claim = Claim(stream, seconds, cost, rows=late, calm_rows=stream.is_usual)
            yield Finding("slowdown", "Pauses get longer", cost.phase, claim, evidence, PAUSES_ADVICE)


def _growing_work(stream: Stream) -> str:
    """Names what the steps work on, if that grows too."""
    text = ""
    for name, words in (("graph_nodes", "operators in autograd's graph"), ("tokens", "tokens")):
        if (amounts := stream.quantity(name)) is not None:
            amounts = amounts[stream.is_step & (amounts > 0)]
            if len(amounts) >= 3 and (levels := levels_of(amounts, 3, 0.5))[-1] >= (1 + GROWTH) * levels[0]:
                text += f" A step's {words} grow too, from {levels[0]:,.0f} to {levels[-1]:,.0f}."
    return text.lstrip()


def _grows(cost: Cost, is_long_run: bool) -> bool:
    """Whether it grows by more than a busy machine would explain."""
    stream, usual = cost.stream, cost.seconds[cost.stream.is_usual]
    own = levels_of(usual, 5).astype(np.float64)
    growth = own[-1] - own[0]
    is_small = growth < LEAST_MEDIAN_S and growth * stream.step_count < 2 * ENOUGH_S
    if growth < GROWTH * own[0] or is_small or trend_score(usual) < LEAST_TREND:
        return False
    rest = levels_of(stream.times.seconds[stream.is_usual] - usual, 5)
    # Other work on the machine slows every part, and comes all at once.
    factor, others_factor = own[-1] / max(own[0], 1e-9), rest[-1] / max(rest[0], 1e-9)
    if is_gradual(own):
        return is_long_run or factor >= 1.5 * others_factor
    is_lasting = own[-2] >= own[0] + growth / 2
    return is_lasting and (is_long_run or factor >= 5 * max(1, others_factor))


def growth_curve(cost: Cost) -> tuple[np.ndarray, np.ndarray]:
    """Gives counts of steps, from 0, and the part's time in a step after each of them."""
    stream = cost.stream
    numbers = np.flatnonzero(stream.is_usual[stream.is_step])
    first = _level_at_start(numbers, cost.usual, 5, 0.25)
    if cost.phase != "data":  # whose first batches may be prefetched
        # Start-up and tracing only add, so the level was no higher than in these.
        first = min(first, float(np.median(cost.seconds[stream.is_step][:_FIRST_STEPS])))
    parts = min(len(numbers) // 3, 50)
    places, levels = levels_of(numbers, parts, 0.5), levels_of(cost.usual, parts, 0.5)
    return np.array([0, *places]), np.array([first, *levels])


def _growth(cost: Cost) -> tuple[float, float, float]:
    """The seconds over the level at the very first step, that level, and the last one."""
    places, levels = growth_curve(cost)
    curve = np.interp(np.arange(cost.stream.step_count), places, levels)
    measured = (cost.seconds[cost.stream.is_step] - levels[0]).clip(0).sum(dtype=np.float64)
    return float(min((curve - levels[0]).sum(), measured)), levels[0], levels[-1]


def _level_at_start(numbers: np.ndarray, series: np.ndarray, parts: int, quantile: float) -> float:
    """Follows the growth between the series' first two parts back to number 0, which start-up may hide."""
    places, levels = levels_of(numbers, parts, quantile), levels_of(series, parts, quantile)
    slope = max(0.0, (levels[1] - levels[0]) / (places[1] - places[0]))
    return float(max(0.0, levels[0] - slope * places[0]))


def _advice(phase: str) -> str:
    if phase == "data":
        return "Look for a cache that no longer fits, storage that throttles, or samples that get larger."
    return (
        "Look for something that is kept and gone through in every step: a list, a metric's state, hooks "
        "that are added again, a graph that is not freed. If there is none, the inputs may grow, or the "
        "device may throttle."
    )
