"""Two runs side by side: what changed, and whether that is more than noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..phases import PHASES
from ..text import counted
from .costs import Cost, callback_costs, split_epoch_starts
from .streams import Stream

COMPARISON_FORMAT = 1
# Neighbouring steps share their luck, so noise is judged between stretches of the run.
_STRETCHES = 10
_STANDARD_ERRORS = 2.5
# No run shows how it would differ from a second one of the same job.
_LEAST_NOISE = 0.02
_LEAST_STEPS = 5
# A smaller stream is shown, and fails no gate.
_GATED_SHARE = 0.1
_UNEXPLAINED = 0.25
# Steps whose work differs by more than this are not compared as steps.
_SAME_WORK = 0.02

Comparison = dict[str, Any]


@dataclass(frozen=True)
class _Series:
    """Seconds in each usual step, with the time between steps spread over them."""

    seconds: np.ndarray

    @classmethod
    def of(cls, cost: Cost, between: np.ndarray | None = None) -> "_Series":
        between = _without_accidents(np.append(cost.between if between is None else between, 0), 1)
        in_steps = _without_accidents(cost.usual, min(2, len(cost.usual) // _LEAST_STEPS))
        return cls(in_steps + between.sum() / cost.stream.step_count)

    def per(self, work: float) -> "_Series":
        return _Series(self.seconds / work)

    @property
    def mean(self) -> float:
        return float(self.seconds.mean())

    @property
    def error(self) -> float:
        means = [part.mean() for part in np.array_split(self.seconds, min(_STRETCHES, len(self.seconds)))]
        return float(np.std(means, ddof=1) / np.sqrt(len(means))) if len(means) > 1 else 0.0


def _without_accidents(seconds: np.ndarray, count: int) -> np.ndarray:
    """Cuts the `count` longest down to the next."""
    return np.minimum(seconds, np.sort(seconds)[max(0, len(seconds) - count - 1)])


_ABSENT = _Series(np.zeros(1))


class _StreamTimes:
    """One run's series for a stream: of each phase, each callback and the whole step."""

    def __init__(self, stream: Stream) -> None:
        self.phases: dict[str, _Series] = {}
        for index, phase in enumerate(PHASES):
            cost, between = Cost(stream, "phase", phase, phase, stream.paced[:, index]), None
            if phase == "data":  # a schedule often traces the very steps that start an epoch
                between, cost.seconds = split_epoch_starts(cost)
            series = _Series.of(cost, between)
            if phase != "profiler" and series.mean:
                self.phases[phase] = series
        self.callbacks = {(cost.name, cost.phase): _Series.of(cost) for cost in callback_costs(stream)}
        self.step = _Series(sum((series.seconds for series in self.phases.values()), np.zeros(1)))


def compare(before: list[Stream], after: list[Stream], limit_percent: float | None) -> Comparison:
    """Compares the streams that two runs share. Raises ValueError if they share none."""
    a, b = ({s.name: s for s in streams if s.step_count and s.steady_s} for streams in (before, after))
    shared = [name for name in a if name in b]
    if not shared:
        names = " and ".join(f"{side} has {', '.join(s) or 'no steps'}" for side, s in (("A", a), ("B", b)))
        raise ValueError(f"the runs share no stream: {names}")
    streams = {name: _compare_stream(a[name], b[name]) for name in shared}
    run_s = sum(b[name].steady_s for name in shared)
    least_s = min(_GATED_SHARE * run_s, max(b[name].steady_s for name in shared))
    failed = [
        name
        for name, stream in streams.items()
        if limit_percent is not None
        and stream["verdict"] == "slower"
        and 100 * judged(stream)["change"] > limit_percent
        and b[name].steady_s >= least_s
    ]
    return {
        "format": COMPARISON_FORMAT,
        "streams": streams,
        "warnings": _warnings(a, b) + _beyond_steps(a, b, streams),
        "fail_above_percent": limit_percent,
        "failed": failed,
    }


def _compare_stream(before: Stream, after: Stream) -> dict[str, Any]:
    a, b = _StreamTimes(before), _StreamTimes(after)
    work = _work(before, after)
    step = _row(a.step, b.step, work)
    phases = {
        phase: _row(a.phases.get(phase), b.phases.get(phase), work)
        for phase in PHASES
        if phase in a.phases or phase in b.phases
    }
    callbacks = [
        {"name": key[0], "phase": key[1], **_row(a.callbacks.get(key), b.callbacks.get(key), work)}
        for key in {**a.callbacks, **b.callbacks}
    ]
    callbacks.sort(key=lambda row: -abs(judged(row)["change_s"]))
    return {
        "a_steps": int(before.is_usual.sum()),
        "b_steps": int(after.is_usual.sum()),
        "work": work,
        **step,
        "cause": _cause(step, phases, callbacks),
        "phases": phases,
        "callbacks": callbacks,
    }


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


def judged(row: dict[str, Any]) -> dict[str, Any]:
    """Gives the times that a row's verdict rests on: for a sample or a token, or else for a step."""
    return row.get("by_work") or row


def _row(before: _Series | None, after: _Series | None, work: dict[str, Any] | None) -> dict[str, Any]:
    row = _change(before, after)
    if work is None:
        return row
    by_work = _change(before and before.per(work["a"]), after and after.per(work["b"]))
    return {**row, "verdict": by_work["verdict"], "by_work": by_work}


def _change(before: _Series | None, after: _Series | None) -> dict[str, Any]:
    a, b = before or _ABSENT, after or _ABSENT
    change = b.mean - a.mean
    noise = max(_STANDARD_ERRORS * float(np.hypot(a.error, b.error)), _LEAST_NOISE * a.mean)
    direction = "slower" if change > 0 else "faster"
    return {
        "a_s": before.mean if before else None,
        "b_s": after.mean if after else None,
        "change_s": change,
        "change": change / a.mean if a.mean else None,
        "noise_s": noise,
        "verdict": "same" if abs(change) <= noise else direction,
    }


def _cause(step: dict[str, Any], phases: dict[str, Any], callbacks: list[dict[str, Any]]) -> str | None:
    """The callback or else the phase that changed most, the way the step did."""
    moved = [phase for phase, row in phases.items() if row["verdict"] == step["verdict"] != "same"]
    if not moved:
        return None
    phase = max(moved, key=lambda phase: abs(judged(phases[phase])["change_s"]))
    for row in callbacks:
        if row["phase"] == phase and judged(row)["change_s"] / judged(phases[phase])["change_s"] > 0.5:
            return str(row["name"])
    return phase


def _beyond_steps(a: dict[str, Stream], b: dict[str, Stream], streams: dict[str, Any]) -> list[str]:
    """Warns if B is longer than its steps explain, as with rare stalls or more frequent evaluations."""
    main = "train" if "train" in streams else next(iter(streams))
    before, after = (sum(s.steady_s for s in side.values()) / side[main].step_count for side in (a, b))
    if after / before - 1 < (streams[main]["change"] or 0) + _UNEXPLAINED:
        return []
    return [
        f"As a whole, B takes {after / before - 1:+.0%} for each step of {main}. The steps compared here do "
        "not show that, and no gate fails for it: see `loopprof report` on B for stalls or evaluations."
    ]


def _warnings(a: dict[str, Stream], b: dict[str, Stream]) -> list[str]:
    first, second = (next(iter(side.values())).record.header for side in (a, b))
    facts = [
        *(
            (f"hardware ({label})", first.machine.get(key), second.machine.get(key))
            for key, label in (("gpu", "GPU"), ("cpu", "CPU"), ("cores", "cores"))
        ),
        ("world size", first.world_size, second.world_size),
        *(
            (f"batch size of {name}", a[name].loader.get("batch_size"), b[name].loader.get("batch_size"))
            for name in a
            if name in b
        ),
    ]
    warnings = [
        f"The runs differ in {what}: {one or 'none'} in A, {other or 'none'} in B."
        for what, one, other in facts
        if one != other
    ]
    for label, side, other_side in (("A", a, b), ("B", b, a)):
        for name, stream in side.items():
            steps = int(stream.is_usual.sum())
            if name not in other_side:
                warnings.append(f"Only {label} has the stream {name}.")
            elif steps < _LEAST_STEPS:
                warnings.append(f"{label} has {counted(steps, 'step')} of {name} to judge the noise by.")
            elif stream.is_traced[stream.is_usual].any():
                warnings.append(f"{label} has only traced steps of {name}, which torch.profiler slows.")
    return warnings
