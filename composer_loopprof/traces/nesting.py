"""Making every track strictly nested. Perfetto drops spans that overlap in any other way."""

import heapq
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, count, groupby
from operator import attrgetter, eq

from .trace_file import Event, metadata

SIDE_TRACK_STRIDE = 10_000_000  # above any thread id
_HALF_A_NANOSECOND = 0.0005  # in microseconds; a trace has no finer times
_START = attrgetter("ts")
_FRAME = "python_function"
# Of two spans that cross, the one that ranks lower moves to a side track.
_RANK = {"marker": 0, "gpu_user_annotation": 0, "user_annotation": 1}

# Spans by process and thread.
Tracks = dict[tuple[int | str | None, int | str | None], list[Event]]
# For each of their spans, the position of its parent.
Parents = dict[tuple[int | str | None, int | str | None], list[int | None]]


def tracks(events: Iterable[Event]) -> Tracks:
    """The spans of each thread, parents before their children."""
    spans: Tracks = defaultdict(list)
    for (kind, pid, tid), run in groupby(events, attrgetter("ph", "pid", "tid")):
        if kind == "X":
            spans[pid, tid].extend(run)
    for track in spans.values():
        _sort(track)
    return spans


def _sort(track: list[Event]) -> None:
    """Sorts by start, which is quick since a trace is almost in that order, and then only the ties."""
    track.sort(key=_START)
    starts, end = list(map(_START, track)), 0
    for first in compress(count(), map(eq, starts, starts[1:])):
        if first >= end:
            end = bisect_right(starts, starts[first], first)
            track[first:end] = sorted(track[first:end], key=lambda event: event.dur or 0.0, reverse=True)


def parents_in(track: list[Event]) -> list[int | None]:
    """Gives the position of each span's parent in a sorted track."""
    parents: list[int | None] = []
    # The innermost open span and its end, and those around it.
    parent: int | None = None
    end = math.inf
    stack: list[tuple[int | None, float]] = []
    for position, event in enumerate(track):
        start = event.ts or 0.0
        while end - start < _HALF_A_NANOSECOND:
            parent, end = stack.pop()
        parents.append(parent)
        stack.append((parent, end))
        parent, end = position, start + (event.dur or 0.0)
    return parents


def with_ancestors(track: list[Event]) -> Iterator[tuple[Event, list[Event]]]:
    """Each span of a sorted track with the spans around it, outermost first."""
    stack: list[Event] = []
    for event, parent in zip(track, parents_in(track), strict=True):
        while stack and (parent is None or stack[-1] is not track[parent]):
            stack.pop()
        yield event, stack
        stack.append(event)


def nest(events: list[Event]) -> None:
    for (pid, tid), track in tracks(events).items():
        side = 0
        while isinstance(tid, int) and (track := _remove_crossings(track)):
            side += 1
            for event in track:
                event.tid = tid + side * SIDE_TRACK_STRIDE
            events.append(metadata("thread_name", pid, track[0].tid, name=f"thread {tid}, overlapping spans"))


def _rank(event: Event) -> int:
    return 3 if event.name.startswith("ProfilerStep#") else _RANK.get(event.cat or "", 2)


def _remove_crossings(track: list[Event]) -> list[Event]:
    """Trims the Python frames that cross a span, and returns the other spans that have to move."""
    moved: list[Event] = []
    stack: list[tuple[float, Event]] = []
    for event, postpone in _in_order(track):
        start, end = event.start, event.end
        while stack and stack[-1][0] < end:
            outer_end, outer = stack[-1]
            if outer_end <= start:
                stack.pop()
            elif outer.cat == _FRAME:
                stack.pop()
                outer.place(outer.start, start)
            elif event.cat == _FRAME and outer_end - start >= end - outer_end:
                end = outer_end
                event.place(start, end)
            elif event.cat == _FRAME:
                event.place(outer_end, end)
                heapq.heappush(postpone, (outer_end, -end, id(event), event))
                break
            elif event.cat == "phase" and outer.cat == "cpu_op":
                # A hook began it from inside its first operator, as in a plain loop's backward.
                start = stack.pop()[1].start
                event.place(start, end)
            elif _rank(outer) < _rank(event):
                moved.append(stack.pop()[1])
            else:
                moved.append(event)
                break
        else:
            stack.append((end, event))
    return sorted(moved, key=lambda event: (event.start, -event.end))


_Postponed = list[tuple[float, float, int, Event]]


def _in_order(track: list[Event]) -> Iterator[tuple[Event, _Postponed]]:
    """The track's spans, merged with those that the caller pushes back with a later start."""
    postponed: _Postponed = []
    for event in track:
        while postponed and postponed[0][:2] < (event.start, -event.end):
            yield heapq.heappop(postponed)[3], postponed
        yield event, postponed
    while postponed:
        yield heapq.heappop(postponed)[3], postponed
