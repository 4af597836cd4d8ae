"""Rare steps in which one part takes much longer than usual."""

from collections.abc import Iterator

import numpy as np

from ...text import counted, duration
from ..causes import Causes
from ..costs import Cost
from ..ranks import OFTEN_WAITS, Peers
from .base import Context, Finding
from .callbacks import CALLBACK_ADVICE

_STEPS_LISTED = 4


def stalls(context: Context) -> Iterator[Finding]:
    """Finds phases and callbacks that have rare spikes."""
    for cost in context.costs("phase", "callback"):
        stream, spikes = cost.stream, cost.spikes
        if spikes is None or not context.matters(spikes.extra.sum()):
            continue
        count, has_own_rule = len(spikes.rows), cost.phase == "data" or cost.kind == "callback"
        if cost.has_frequent_spikes and (has_own_rule or 4 * count > stream.step_count):
            continue
        if stream.name in context.peers and _waits_for_tracing(cost, spikes.rows, context.peers[stream.name]):
            continue
        cause = Causes(stream).of(spikes.rows)
        if not cause.startswith(cost.name):  # another part was slower still in the same steps
            cause = cost.label
        evidence = (
            f"In {stream.name}, {cause} stalls {_when(stream.numbers[spikes.rows], spikes.period)}, for "
            f"{duration(np.median(spikes.extra))} where a step takes {duration(stream.usual_step_s)} "
            f"({counted(count, 'stall')})"
        )
        seconds, advice = spikes.extra.sum(), _advice(cost.phase, spikes.period, "(marker " in cause)
        yield Finding.about(
            cost, "stalls", "Some steps stall", seconds, evidence, advice, subject=cause, rows=spikes.rows
        )


def _waits_for_tracing(cost: Cost, rows: np.ndarray, peers: Peers) -> bool:
    """Whether most of the rows only wait for a rank that is tracing."""
    return cost.phase in OFTEN_WAITS and bool(np.isin(rows, peers.rows[~peers.is_usual]).mean() > 0.5)


def _when(steps: np.ndarray, period: int | None) -> str:
    listed = ", ".join(map(str, steps[:_STEPS_LISTED])) + (", ..." if len(steps) > _STEPS_LISTED else "")
    if period:
        return f"every {period} steps ({listed})"
    return f"at steps {listed}" if len(steps) > 1 else f"at step {listed}"


def _advice(phase: str, period: int | None, is_in_marker: bool) -> str:
    if phase == "data":
        return (
            "Look for large samples, shard changes or slow storage at these steps. "
            "With workers, a larger prefetch_factor bridges the gaps."
        )
    if phase == "callbacks":
        return CALLBACK_ADVICE
    if is_in_marker:
        return "Do that marker's work less often, or move it to a thread."
    if period:
        return f"Look for what the job does every {period} steps, and put a marker around it."
    return (
        "Look for unusually large batches, recompilation for new shapes, or other work on this machine. "
        "The report's page shows the slowest steps as timelines."
    )
