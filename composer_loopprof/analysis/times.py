"""A stream's times on one clock: the host's or the GPU's."""

import numpy as np

from ..phases import PHASES


class Times:
    """The seconds of each row of a stream, by phase and in all. The arrays are shared, and so read-only."""

    def __init__(self, phases: np.ndarray) -> None:
        self.phases = np.asfortranarray(phases)  # rows by PHASES, with each phase in one piece
        self.seconds = self.phases.sum(axis=1, dtype=np.float64)
        self.phases.flags.writeable = self.seconds.flags.writeable = False

    def phase(self, name: str) -> np.ndarray:
        return self.phases[:, PHASES.index(name)]
