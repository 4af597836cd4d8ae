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

    # Sentences that follow the evidence and its share of the run.
    remarks: str = ""

    def to_dict(self, wall_s: float) -> dict[str, Any]:
        """`wall_s` is what the whole run took. Merging changes `seconds`, so the share is added only here."""
        keys = ("kind", "stream", "subject", "rank", "seconds", "evidence", "advice")
        share = f": {self.seconds / wall_s:.0%} of the run" if self.seconds and wall_s else ""
        evidence = f"{self.evidence}{share}.{self.remarks}"
        return {**{key: getattr(self, key) for key in keys}, "evidence": evidence}

    def absorb(self, other: "Finding") -> None:
        """Takes over a smaller finding that has the same cause."""
        self.seconds += other.seconds
        self.remarks += f" That includes the same in {other.subject} ({duration(other.seconds)})."


def matters(seconds: float, run_s: float, share: float = LEAST_SHARE) -> bool:
    return seconds >= max(LEAST_S, share * run_s)
