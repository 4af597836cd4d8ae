"""One stream's steps in two runs: the whole step, each phase and each callback."""

from typing import Any

import numpy as np

from ...phases import PHASES
from ..costs import Cost, callback_costs, split_epoch_starts
from ..streams import Stream
from .series import Change, Series, change_of, judged

# Steps whose work differs by more than this are not compared as steps.
_SAME_WORK = 0.02
# These are timed apart even where the model's work is not.
_OUTSIDE_THE_MODEL = ("data", "callbacks", "checkpoint")


class _StreamTimes:
    """One run's series for a stream: of each phase, each callback and the whole step."""

    def __init__(self, stream: Stream) -> None:
        self.phases: dict[str, Series] = {}
        for phase in PHASES:
            cost, between = Cost(stream, "phase", phase, phase, stream.own_seconds(phase)), None
            if phase == "data":  # a schedule often traces the very steps that start an epoch
                between, cost.seconds = split_epoch_starts(cost)
            series = Series.of(cost, between)
            if phase != "profiler" and series.mean:
                self.phases[phase] = series
        self.callbacks = {(cost.name, cost.phase): Series.of(cost) for cost in callback_costs(stream)}
        self.step = Series(sum((series.seconds for series in self.phases.values()), np.zeros(1)))


def compare_steps(before: Stream, after: Stream) -> Change:
    a, b = _StreamTimes(before), _StreamTimes(after)
    work = _work(before, after)
    step = change_of(a.step, b.step, work)
    phases = {
        phase: change_of(a.phases.get(phase), b.phases.get(phase), work)
        for phase in PHASES
        if phase in a.phases or phase in b.phases
    }
    callbacks = [
        {"name": key[0], "phase": key[1], **change_of(a.callbacks.get(key), b.callbacks.get(key), work)}
        for key in {**a.callbacks, **b.callbacks}
    ]
    callbacks.sort(key=lambda row: -abs(judged(row)["change_s"]))
    return {
        "a_steps": int(before.is_usual.sum()),
        "b_steps": int(after.is_usual.sum()),
        "a_step_s": before.step_s,
        "b_step_s": after.step_s,
        "work": work,
        **step,
        "cause": _cause(step, phases, callbacks),
        "phases": phases,
        "callbacks": callbacks,
    }


def unsplit_side(phases: dict[str, Change]) -> str | None:
    """Names the run whose model is all in `other`, if the other one's has a forward pass."""
    forward = phases.get("forward")
    return next((side for side in "AB" if forward and forward[f"{side.lower()}_s"] is None), None)


def _work(before: Stream, after: Stream) -> dict[str, Any] | None:
    """Gives the tokens, or else the samples, of a usual step in each run; None if they are the same."""
    for unit in ("token", "sample"):
        a, b = (_per_step(stream, f"{unit}s") for stream in (before, after))
        if a and b:
            return {"unit": unit, "a": a, "b": b} if abs(b / a - 1) > _SAME_WORK else None
    return None


def _per_step(stream: Stream, quantity: str) -> float | None:
    amounts = stream.quantity(quantity)
    counted = None if amounts is None else amounts[stream.is_usual & (amounts > 0)]
    return float(counted.mean()) if counted is not None and len(counted) else None


def _cause(step: Change, phases: dict[str, Change], callbacks: list[Change]) -> str | None:
    """Names the callback or else the phase that changed most, the way the step did."""
    moved = [phase for phase, row in phases.items() if row["verdict"] == step["verdict"] != "same"]
    if unsplit_side(phases):
        least_s = abs(judged(step)["change_s"]) / 2
        moved = [p for p in moved if p in _OUTSIDE_THE_MODEL and abs(judged(phases[p])["change_s"]) > least_s]
    if not moved:
        return None
    phase = max(moved, key=lambda phase: abs(judged(phases[phase])["change_s"]))
    for row in callbacks:
        if row["phase"] == phase and judged(row)["change_s"] / judged(phases[phase])["change_s"] > 0.5:
            return str(row["name"])
    return phase
