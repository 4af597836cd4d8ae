"""The span trees of each stream's slowest steps. All other steps lose their spans when they end."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from ..store.schema import BETWEEN_STEPS, TRACED, SlowStep
from .timeline import Row

SLOW_STEPS = 10
MAX_SLOW_STEP_SPANS = 500
# Keeps a run that slows down steadily from writing every step.
_MARGIN = 1.02

_Group = tuple[int, int]  # a stream's traced steps compete among themselves


class SlowestSteps:
    def __init__(self) -> None:
        # Heaps: the training thread's of (length, position, row), and the writer's of lengths.
        self._slowest: dict[_Group, list[tuple[int, int, Row]]] = defaultdict(list)
        self._written: dict[_Group, list[int]] = defaultdict(list)

    def offer(self, row: Row, position: int) -> None:
        if row.flags & BETWEEN_STEPS:
            return
        slowest, length = self._slowest[row.stream, row.flags & TRACED], sum(row.phases)
        if len(slowest) < SLOW_STEPS:
            heapq.heappush(slowest, (length, position, row))
        elif length > slowest[0][0]:
            heapq.heapreplace(slowest, (length, position, row))

    def trees(self, positions: range) -> Iterator[SlowStep]:
        """Those that go into the record along with the rows at these positions."""
        for group, slowest in list(self._slowest.items()):
            written = self._written[group]
            for length, position, row in sorted(slowest, reverse=True):
                is_full = len(written) == SLOW_STEPS
                if position in positions and length > (_MARGIN * written[0] if is_full else 0):
                    (heapq.heapreplace if is_full else heapq.heappush)(written, length)
                    yield SlowStep(position, _tree(row))


def _tree(row: Row) -> list[tuple[int, float, float]]:
    spans = heapq.nlargest(MAX_SLOW_STEP_SPANS, row.spans, key=lambda span: span.end - span.start)
    tree = [(s.label.id, (s.start - row.start) / 1e9, (s.end - s.start) / 1e9) for s in spans]
    return sorted(tree, key=lambda span: (span[1], -span[2]))
