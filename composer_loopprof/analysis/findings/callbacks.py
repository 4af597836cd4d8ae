"""Callbacks that take much of the run."""

from collections.abc import Iterator

import numpy as np

from ...text import duration
from ..patterns import ENOUGH_S, LEAST_REPEATED_S, LEAST_SINGLE_S
from ..streams import Stream
from .base import Claim, Context, Finding


def slow_callback(context: Context) -> Iterator[Finding]:
    """Finds callbacks that are slow in many steps, or between steps."""
    for cost in context.costs("callback"):
        if not context.matters(cost.steady_s + _repeated_s(cost.between)):
            continue
        if cost.between.sum() > cost.total_s / 2:
            size = f"up to {duration(cost.between.max())} at a time, between steps"
        else:
            size = cost.describe_uneven() or f"{duration(cost.usual.mean())} a step"
        title, evidence = f"{cost.name} is slow", f"In {cost.stream.name}, {cost.label} takes {size}"
        claim = Claim(cost.stream, cost.total_s, cost)
        yield Finding("slow_callback", title, cost.name, claim, evidence, callback_advice(cost.stream))


def callback_advice(stream: Stream) -> str:
    text = "Run it less often, or move its work (I/O, plots, uploads) to a background thread."
    return f"{text} Keep values on the GPU, and read them every few steps." if stream.is_on_device else text


def _repeated_s(times: np.ndarray) -> float:
    """Sums the times, or gives 0 if a busy machine could account for them."""
    is_real = (times >= LEAST_REPEATED_S).sum() >= 3 or times.max(initial=0) >= LEAST_SINGLE_S
    return float(times.sum()) if is_real or times.sum() >= ENOUGH_S else 0.0
