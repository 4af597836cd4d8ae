"""A change between two series of step times, and whether it is more than noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..costs import Cost

# Neighbouring steps share their luck, so noise is judged between stretches of the run.
_STRETCHES = 10
_STANDARD_ERRORS = 2.5
# No run shows how it would differ from a second one of the same job.
_LEAST_NOISE = 0.02
LEAST_STEPS = 5

# One row of a comparison. docs/report.md has its keys.
Change = dict[str, Any]


@dataclass(frozen=True)
class Series:
    """Seconds in each usual step, with the time between steps spread over them."""

    seconds: np.ndarray

    @classmethod
    def of(cls, cost: Cost, between: np.ndarray | None = None) -> "Series":
        between = _without_accidents(np.append(cost.between if between is None else between, 0), 1)
        in_steps = _without_accidents(cost.usual, min(2, len(cost.usual) // LEAST_STEPS))
        return cls(in_steps + between.sum() / cost.stream.step_count)

    def per(self, work: float) -> "Series":
        return Series(self.seconds / work)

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


_ABSENT = Series(np.zeros(1))


def change_of(before: Series | None, after: Series | None, work: dict[str, Any] | None = None) -> Change:
    """Compares two series. If the `work` in their steps differs, the verdict is that for one unit of it."""
    a, b = before or _ABSENT, after or _ABSENT
    change = b.mean - a.mean
    noise = max(_STANDARD_ERRORS * float(np.hypot(a.error, b.error)), _LEAST_NOISE * a.mean)
    direction = "slower" if change > 0 else "faster"
    row = {
        "a_s": before.mean if before else None,
        "b_s": after.mean if after else None,
        "change_s": change,
        "change": change / a.mean if a.mean else None,
        "noise_s": noise,
        "verdict": "same" if abs(change) <= noise else direction,
    }
    if work is None:
        return row
    by_work = change_of(before and before.per(work["a"]), after and after.per(work["b"]))
    return {**row, "verdict": by_work["verdict"], "by_work": by_work}


def judged(row: Change) -> Change:
    """Gives the times that a row's verdict rests on: for a sample or a token, or else for a step."""
    return row.get("by_work") or row


def work_of(stream: Change) -> list[float]:
    """Gives the units in a step of A and of B by which a compared stream is judged."""
    return [stream["work"][side] if stream["work"] else 1.0 for side in "ab"]
