"""Stretches of time, in a trace's microseconds."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from .trace_file import Event

Interval = tuple[float, float]


class Intervals:
    """The time in which at least one of some intervals runs."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif start < end:
                self._starts.append(start)
                self._ends.append(end)
        self._sums = list(accumulate((end - start for start, end in self), initial=0.0))

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Intervals":
        return cls((event.start, event.end) for event in events)

    def __iter__(self) -> Iterator[Interval]:
        return zip(self._starts, self._ends, strict=True)

    def __or__(self, other: Iterable[Interval]) -> "Intervals":
        return Intervals([*self, *other])

    @property
    def seconds(self) -> float:
        return self._sums[-1] / 1e6

    def between(self, start: float, end: float) -> float:
        """The microseconds that they cover of an interval."""
        return self._before(end) - self._before(start)

    def outside(self, event: Event) -> float:
        """The microseconds of an event that they do not cover."""
        return max(0.0, event.end - event.start - self.between(event.start, event.end))

    def _before(self, time: float) -> float:
        count = bisect_right(self._starts, time)
        return self._sums[count] - max(0.0, self._ends[count - 1] - time) if count else 0.0

    def gaps(self, start: float, end: float) -> Iterator[Interval]:
        """Yields the parts of an interval that they do not cover."""
        index = bisect_right(self._ends, start)
        while index < len(self._starts) and self._starts[index] < end:
            if start < self._starts[index]:
                yield start, self._starts[index]
            start = self._ends[index]
            index += 1
        if start < end:
            yield start, end
