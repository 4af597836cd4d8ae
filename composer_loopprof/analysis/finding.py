"""One thing to fix, and the sizes below which nothing is worth the reader's time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..words import duration

LEAST_S = 0.1
LEAST_SHARE = 0.05
# A busy machine takes the CPU away for some milliseconds at a time. A median above this is not that.
LEAST_MEDIAN_S = 0.003
# Nor is a repeated delay of this length, or a single one of the next.
LEAST_REPEATED_S = 0.03
LEAST_SINGLE_S = 0.3
# So much lost time is worth a finding however small its pieces are.
ENOUGH_S = 5.0
# In a longer run, the neighbours' comings and goings no longer look like a pattern.
LONG_RUN_S = 60.0


@dataclass
class Finding:
    kind: str
    stream: str | None
    subject: str
    seconds: float
    evidence: str
    advice: str
    rank: int | None = None
    # Where its time is, for telling whether it only echoes another finding.
    phase: str = ""
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def to_dict(self) -> dict[str, Any]:
        keys = ("kind", "stream", "subject", "rank", "seconds", "evidence", "advice")
        return {key: getattr(self, key) for key in keys}

    def absorb(self, other: "Finding") -> None:
        """Takes over a smaller finding that has the same cause."""
        self.seconds += other.seconds
        self.evidence += f" The same goes for {other.subject} ({duration(other.seconds)})."


def matters(seconds: float, run_s: float, share: float = LEAST_SHARE) -> bool:
    return seconds >= max(LEAST_S, share * run_s)


def of_the_run(seconds: float, run_s: float) -> str:
    return f"{min(1.0, seconds / run_s):.0%} of the run"
