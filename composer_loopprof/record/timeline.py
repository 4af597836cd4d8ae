"""Self time. Each moment belongs to the open span that was entered last, and so to exactly one phase.

This is the hot path: it reads the clock and adds integers, and cannot raise.
"""

from itertools import cycle
from threading import get_ident
from typing import Any, Protocol

from msgspec import Struct

from ..phases import PHASES
from . import clock
from .labels import PHASE, SpanLabel

OPEN = -1
MAX_SPANS_PER_ROW = 10_000


class Span(Struct, gc=False, eq=False):
    label: SpanLabel
    start: int
    parent: Any = None
    phase_totals: Any = None  # the phase totals that it is credited to when it ends
    own: int = 0
    end: int = OPEN
    anchor: Any = None


class Row(Struct, gc=False, eq=False):
    """One step of a stream, or its time between steps."""

    stream: int
    epoch: int
    step: int
    flags: int
    start: int
    phases: list[int]
    spans: list[Span]
    # Calls and time by label, of the spans past the limit.
    overflow: dict[int, tuple[int, int]] | None = None

    def add(self, span: Span) -> None:
        if len(self.spans) < MAX_SPANS_PER_ROW:
            self.spans.append(span)
        elif span.label.has_row:
            self.overflow = overflow = self.overflow or {}
            calls, time = overflow.get(span.label.id, (0, 0))
            overflow[span.label.id] = (calls + 1, time + span.own)


no_time = ([0] * len(PHASES)).copy


class Watcher(Protocol):
    def entered(self, span: Span) -> None: ...
    def left(self, span: Span) -> None: ...


class Timeline:
    __slots__ = ("clock", "open_markers", "row", "since", "thread", "top", "watchers")

    def __init__(self) -> None:
        self.reset(thread=None)

    def reset(self, thread: int | None) -> None:
        self.clock = clock.now
        self.thread = thread  # the training thread; None while nothing is recorded
        self.since = self.clock()
        self.row = Row(0, 0, 0, 0, self.since, no_time(), [])
        self.top = Span(PHASE["other"], self.since)
        self.watchers: tuple[Watcher, ...] = ()
        # The training thread's. They take no time from the spans around them.
        self.open_markers: set[Span] = set()

    def enter(self, label: SpanLabel) -> Span:
        now = self.clock()
        top = self.top
        top.own += now - self.since
        self.since = now
        self.top = span = Span(label, now, top, self.row.phases)
        if self.watchers:
            for watcher in self.watchers:
                watcher.entered(span)
        return span

    def leave(self, span: Span) -> None:
        """Spans may be left in any order, and more than once."""
        if span.end != OPEN:
            return
        span.end = now = self.clock()
        top = self.top
        top.own += now - self.since
        self.since = now
        if top is span:
            self.top = span.parent
        else:
            self._unlink(span)
        span.phase_totals[span.label.phase] += span.own
        spans = self.row.spans
        if len(spans) < MAX_SPANS_PER_ROW:
            spans.append(span)
        else:
            self.row.add(span)
        if self.watchers:
            for watcher in self.watchers:
                watcher.left(span)

    def leave_scope(self, root: Span, outer: Row) -> None:
        """Ends a step's or a pass's span with all that is still open inside it."""
        while self.top is not root and root.end == OPEN and self.top.parent is not None:
            self.leave(self.top)
        self.leave(root)
        self.row = outer

    def settle(self) -> None:
        """Brings the innermost span's time up to now."""
        now = self.clock()
        self.top.own += now - self.since
        self.since = now

    def _unlink(self, span: Span) -> None:
        child = self.top
        while child is not None and child.parent is not span:
            child = child.parent
        if child is not None:
            child.parent = span.parent

    def watch(self, watcher: Watcher) -> None:
        self.watchers = (*self.watchers, watcher)

    def unwatch(self, watcher: Watcher) -> None:
        self.watchers = tuple(other for other in self.watchers if other is not watcher)


class Block:
    """A reusable `with` block that takes its labels in turn. None stands for a use that is not timed.

    Lightning enters many in each step, so this spells out the usual case of `enter` and `leave`.
    """

    __slots__ = ("_labels", "_open", "_timeline")

    def __init__(self, timeline: Timeline, labels: list[SpanLabel | None]) -> None:
        self._timeline, self._labels = timeline, cycle(labels)
        self._open: list[Span | None] = []

    def __enter__(self) -> None:
        timeline = self._timeline
        if timeline.thread != get_ident():
            return
        label = next(self._labels)
        if label is None or timeline.watchers:
            self._open.append(None if label is None else timeline.enter(label))
            return
        now, top = timeline.clock(), timeline.top
        top.own += now - timeline.since
        timeline.since = now
        timeline.top = span = Span(label, now, top, timeline.row.phases)
        self._open.append(span)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        timeline = self._timeline
        if timeline.thread != get_ident() or not self._open or (span := self._open.pop()) is None:
            return
        spans = timeline.row.spans
        if span is not timeline.top or timeline.watchers or len(spans) >= MAX_SPANS_PER_ROW:
            timeline.leave(span)
            return
        span.end = now = timeline.clock()
        span.own += now - timeline.since
        timeline.since, timeline.top = now, span.parent
        span.phase_totals[span.label.phase] += span.own
        spans.append(span)
