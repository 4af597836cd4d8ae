"""What tracing has cost so far, and whether the default schedule may take another cycle."""

from collections import defaultdict
from dataclasses import dataclass

from ..record.labels import PROFILER
from ..record.timeline import Row
from ..store.schema import BETWEEN_STEPS, COMPILED, TRACED

FREE_CYCLES = 10
SHARE = 0.01


@dataclass
class _Steps:
    count: int = 0
    nanoseconds: int = 0


class Budget:
    def __init__(self) -> None:
        self._run_ns = self._saving_ns = 0
        self._steps: defaultdict[tuple[int, bool], _Steps] = defaultdict(_Steps)  # by stream and if traced
        self._offered = self._taken = 0

    def observe(self, row: Row) -> None:
        length = sum(row.phases)
        self._run_ns += length
        self._saving_ns += row.phases[PROFILER]
        if not row.flags & (BETWEEN_STEPS | COMPILED):
            steps = self._steps[row.stream, bool(row.flags & TRACED)]
            steps.count += 1
            steps.nanoseconds += length

    def allows_cycle(self) -> bool:
        """Answers for the next cycle that the schedule offers."""
        index, self._offered = self._offered, self._offered + 1
        if self._taken >= FREE_CYCLES:
            cost, allowance = self._cost_ns(), SHARE * self._run_ns
            # A rank that traces holds up the others. They agree with no collective by keeping to every
            # 2nd, 4th, 8th... offer: those of a rank that can afford fewer are among the others'.
            spacing = 1
            while spacing * allowance / index < cost / self._taken and spacing <= index:
                spacing *= 2
            if cost >= allowance or index % spacing:
                return False
        self._taken += 1
        return True

    def _cost_ns(self) -> float:
        """Adds the `profiler` phase and what traced steps took beyond the others; all of it if none did."""
        cost = float(self._saving_ns)
        for (stream, is_traced), traced in list(self._steps.items()):
            if is_traced:
                usual = self._steps[stream, False]
                cost += max(0.0, traced.nanoseconds - traced.count * usual.nanoseconds / max(1, usual.count))
        return cost
