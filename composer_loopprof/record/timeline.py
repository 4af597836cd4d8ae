"""Self time. Each moment belongs to the open span that was entered last, and so to exactly one phase.

This is the hot path: it reads the clock and adds integers, and cannot raise.
"""

import sys
from itertools import count
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field

from ..phases import PHASES
from . import clock
from .labels import PHASE, SpanLabel

OPEN = -1
MAX_SPANS_PER_ROW = 10_000


class Span(Struct, gc=False, eq=False):
    label: SpanLabel
    start: int
    parent: Any = None
    # The row in which it began, and that row's `phases`. The row itself would make a cycle of references.
    row_id: int = -1
    phase_totals: Any = None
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
    # The rows for one pass's time between steps all have the same.
    id: int = field(default_factory=count().__next__)

    def add(self, span: Span) -> None:
        if len(self.spans) < MAX_SPANS_PER_ROW:
            self.spans.append(span)
        elif span.label.has_row:
            self.overflow = overflow = self.overflow or {}
            calls, time = overflow.get(span.label.id, (0, 0))
            overflow[span.label.id] = (calls + 1, time + span.own)


def no_time() -> list[int]:
    return [0] * len(PHASES)


class ErrorSite(NamedTuple):
    """Where the loop was when an exception was first seen."""

    error: tuple[int, type] | None  # its id and type; None for one that Python will not show us again
    row: Row
    phase: int

    def is_of(self, error: BaseException) -> bool:
        return self.error in (None, *((id(one), type(one)) for one in (error, error.__context__)))


class Watcher(Protocol):
    def entered(self, span: Span) -> None: ...
    def left(self, span: Span) -> None: ...


class Timeline:
    """The stack of open spans, and the row that new ones count for."""

    def __init__(self) -> None:
        self.reset(thread=None)

    def reset(self, thread: int | None) -> None:
        self.thread = thread  # the training thread; None while nothing is recorded
        self.since = clock.now()
        self.row = Row(0, 0, 0, 0, self.since, no_time(), [])
        self.top = Span(PHASE["other"], self.since)
        self.watchers: tuple[Watcher, ...] = ()
        self.error_site: ErrorSite | None = None  # since the latest step began
        # The training thread's. They take no time from the spans around them.
        self.open_markers: set[Span] = set()

    def enter(self, label: SpanLabel) -> Span:
        self.settle()
        self.top = span = Span(label, self.since, self.top, self.row.id, self.row.phases)
        for watcher in self.watchers:
            watcher.entered(span)
        return span

    def leave(self, span: Span) -> None:
        """Spans may be left in any order, and more than once."""
        if span.end != OPEN:
            return
        if (error := sys.exc_info()[1]) is None:
            if self.error_site and self.error_site.error:  # it has been caught
                self.error_site = None
        elif not isinstance(error, StopIteration | GeneratorExit):
            self.note_error(error)
        self.settle()
        span.end = self.since
        if self.top is span:
            self.top = span.parent
        else:
            self._unlink(span)
        span.phase_totals[span.label.phase] += span.own
        self.row.add(span)
        for watcher in self.watchers:
            watcher.left(span)

    def note_error(self, error: BaseException | None, is_shown_again: bool = True) -> None:
        """Remembers the innermost span, unless the exception has been seen further in. None is any."""
        site = self.error_site
        if site is None or (error is not None and not site.is_of(error)):
            site = ErrorSite(None, self.row, self.top.label.phase)
        is_known = error is not None and is_shown_again
        self.error_site = site._replace(error=(id(error), type(error)) if is_known else None)

    def leave_scope(self, root: Span, outer: Row) -> None:
        """Ends a step's or a pass's span with all that is still open inside it."""
        while self.top is not root and root.end == OPEN and self.top.parent is not None:
            self.leave(self.top)
        self.leave(root)
        self.row = outer

    def settle(self) -> None:
        """Brings the innermost span's time up to now."""
        now = clock.now()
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
