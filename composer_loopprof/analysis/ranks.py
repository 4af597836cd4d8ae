"""How late each rank was, step by step."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RankSteps:
    ranks: list[int]
    steps: np.ndarray  # step numbers
    # Ranks by steps: the seconds by which a rank was later than its peers. NaN where it has no such step.
    lateness: np.ndarray
