"""Making every track strictly nested. Perfetto drops spans that overlap in any other way."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, count, groupby
from operator import attrgetter, eq

from .trace_file import DEVICE_WORK, E, Event, Thread, metadata

SIDE_TRACK_STRIDE = 10_000_000  # above any thread id
SIDE_TRACK = ", overlapping spans"  # ends such a track's name
HALF_A_NANOSECOND = 0.0005  # in microseconds; a trace has no finer times
_START = attrgetter("ts")
_FRAME = "python_function"
# Of two spans that cross, the one that ranks lower moves to a side track.
_RANK = {"marker": 0, "gpu_user_annotation": 0, "user_annotation": 1}


def tracks(events: Iterable[E]) -> dict[Thread, list[E]]:
    """The spans of each thread, parents before their children."""
    spans: dict[Thread, list[E]] = defaultdict(list)
    for (kind, pid, tid), run in groupby(events, attrgetter("ph", "pid", "tid")):
        if kind == "X":
            spans[pid, tid].extend(run)
    for track in spans.values():
        _sort(track)
    return spans


def _sort(track: list[E]) -> None:
    """Sorts by start, which is quick since a trace is almost in that order, and then only the ties."""
    track.sort(key=_START)
    starts, end = list(map(_START, track)), 0
    for first in compress(count(), map(eq, starts, starts[1:])):
        if first >= end:
            end = bisect_right(starts, starts[first], first)
            track[first:end] = sorted(track[first:end], key=lambda event: event.dur or 0.0, reverse=True)


def with_ancestors(track: list[E]) -> Iterator[tuple[E, list[E]]]:
    """Yields each span of a sorted track with the spans around it, outermost first."""
    stack: list[E] = []
    for event in track:
        while stack and stack[-1].start + (stack[-1].dur or 0.0) - event.start < HALF_A_NANOSECOND:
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
            events.append(metadata("thread_name", pid, track[0].tid, name=f"thread {tid}{SIDE_TRACK}"))


def _rank(event: Event) -> int:
    return 3 if event.name.startswith("ProfilerStep#") else _RANK.get(event.cat or "", 2)


def _remove_crossings(track: list[Event]) -> list[Event]:
    """Trims the frames and kernels that cross a span, and returns the other spans that have to move."""
    moved: list[Event] = []
    stack: list[tuple[float, Event]] = []
    for event, postpone in _in_order(track):
        start, end = event.start, event.end
        while stack and stack[-1][0] < end:
            outer_end, outer = stack[-1]
            if outer_end <= start:
                stack.pop()
            elif outer.cat == _FRAME or _overlaps_slightly(outer, event):
                stack.pop()
                outer.move(outer.start, start)
            elif event.cat == _FRAME and outer_end - start >= end - outer_end:
                end = outer_end
                event.move(start, end)
            elif event.cat == _FRAME:
                event.move(outer_end, end)
                heapq.heappush(postpone, (outer_end, -end, id(event), event))
                break
            elif event.cat == "phase" and outer.cat == "cpu_op":
                # A hook began it from inside its first operator, as in a plain loop's backward.
                start = stack.pop()[1].start
                event.move(start, end)
            elif _rank(outer) < _rank(event):
                moved.append(stack.pop()[1])
            else:
                moved.append(event)
                break
        else:
            stack.append((end, event))
    return sorted(moved, key=lambda event: (event.start, -event.end))


def _overlaps_slightly(kernel: Event, following: Event) -> bool:
    """A GPU may begin a stream's next kernel while the last one ends."""
    is_work = kernel.cat in DEVICE_WORK and following.cat in DEVICE_WORK
    return is_work and kernel.end - following.start < following.start - kernel.start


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
