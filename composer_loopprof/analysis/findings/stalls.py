"""Rare steps in which one part takes much longer than usual."""

from collections.abc import Iterator

import numpy as np

from ...text import duration, phase_name
from ..causes import Causes
from ..costs import Cost
from ..ranks import OFTEN_WAITS, Peers
from .base import Claim, Context, Finding, SampledLine
from .callbacks import callback_advice
from .code import line_advice
from .places import line_of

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
        which = "That adds" if count == 1 else f"Each of the {count:,} stalls adds about"
        extra, usual = duration(np.median(spikes.extra)), duration(stream.median_step_s)
        when = _when(stream.numbers[spikes.rows], spikes.period)
        evidence = (
            f"In {stream.name}, {phase_name(cause)} stalls {when}. {which} {extra} to a step that usually "
            f"takes {usual}"
        )
        rows = np.isin(np.arange(len(cost.seconds)), spikes.rows)
        claim = Claim(stream, spikes.extra.sum(), cost, rows=rows, calm_rows=stream.is_usual & ~rows)
        sampled = line_of(claim)
        advice = _advice(cost, spikes.period, "(marker " in cause, sampled)
        yield Finding("stalls", "Some steps stall", cause, claim, evidence, advice, sampled=sampled)


def _waits_for_tracing(cost: Cost, rows: np.ndarray, peers: Peers) -> bool:
    """Whether most of the rows only wait for a rank that is tracing."""
    return cost.phase in OFTEN_WAITS and bool(np.isin(rows, peers.rows[~peers.is_usual]).mean() > 0.5)


def _when(steps: np.ndarray, period: int | None) -> str:
    listed, has_more = ", ".join(map(str, steps[:_STEPS_LISTED])), len(steps) > _STEPS_LISTED
    if period:
        return f"every {period} steps ({listed}{', ...' * has_more})"
    return f"at step{'s' * (len(steps) > 1)} {listed}{' and later ones' * has_more}"


def _advice(cost: Cost, period: int | None, is_in_marker: bool, sampled: SampledLine | None) -> str:
    if cost.phase == "data":
        text = "Look for large samples, shard changes or slow storage at these steps."
        has_workers = cost.stream.loader.get("num_workers")
        return f"{text} {'A larger prefetch_factor' if has_workers else 'Loader workers'} would hide them."
    if cost.phase == "callbacks":
        return callback_advice(cost.stream)
    if is_in_marker:
        return "Do that marker's work less often, or move it to a thread."
    # In the model's phases, and with no model attached, the line may only be the call of the model.
    is_outside_model = cost.phase == "other" and cost.stream.host.phase("forward").any()
    if sampled and sampled.line.is_users and is_outside_model and period:
        return line_advice(sampled.line)
    if period:
        return f"Look for what the job does every {period} steps, and put a marker around it."
    return (
        "Look for unusually large batches, recompilation for new shapes, or other work on this machine. "
        "The report's page shows the slowest steps as timelines."
    )
