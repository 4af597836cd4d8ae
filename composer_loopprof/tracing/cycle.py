"""One cycle while it is being recorded: our marks, and the torch session that they are anchored in."""

import math
import threading
import time
from itertools import count
from typing import Any

from ..faults import ignoring
from ..phases import PHASES
from ..record import clock
from ..record.labels import SpanLabel
from ..record.timeline import Span
from ..text import storable
from ..traces.pending import ANCHOR, Mark
from .modules import ModuleSpans
from .requests import TraceRequest
from .torch_session import Anchor, TorchSession

MAX_MARKS = 500_000

Counters = dict[str, dict[str, float]]


class Cycle:
    """Watches the timeline during its steps. Stamps taken outside torch are too loose for strict
    nesting, so each span on the training thread is also a numbered span in torch's own trace."""

    def __init__(self, owner: Any, request: TraceRequest | None) -> None:
        self.owner = owner
        self.request = request
        self.session: TorchSession | None = None
        self.modules: ModuleSpans | None = None
        self.is_recording = False
        self.age = 0  # in steps, with those of the warm-up
        self.steps: list[int] = []
        self.marks: list[Mark] = []
        self.thread_names: dict[int, str] = {}
        self.pause: Span | None = None
        # While it has no session because of a pass inside it, the number of passes around that one.
        self.suspended_at: int | None = None
        self._thread = threading.get_ident()
        self._to_wall = time.time_ns() - clock.now()
        self._open: dict[int, tuple[Mark, Any]] = {}
        self._counters: list[tuple[Mark, dict[Any, Any]]] = []
        self._step_marks_from = 0
        self._anchor_numbers = count()

    @property
    def is_full(self) -> bool:
        return len(self.marks) >= MAX_MARKS

    def begin_step(self, number: int) -> None:
        self.steps.append(number)
        self._step_marks_from = len(self.marks)

    def cancel_step(self) -> None:
        self.steps.pop()
        self.marks[self._step_marks_from :] = [
            m for m in self.marks[self._step_marks_from :] if m.kind == "counter"
        ]

    def entered(self, span: Span) -> None:
        label = span.label
        if self.pause is None and label.kind != "gap":
            span.anchor = self.open(label, span.start, is_on_timeline=True)
            if label.kind == "pass":
                self.pause = span

    def left(self, span: Span) -> None:
        if span.anchor is not None:
            self.close(span.anchor, span.end)
            span.anchor = None
        if span is self.pause:
            self.pause = None

    def add(
        self, kind: str, name: str, at: int, categories: tuple[str, ...] = (), is_on_timeline: bool = False
    ) -> Mark:
        mark = Mark(
            kind, name, at + self._to_wall, step=self.steps[-1] if self.steps else 0, categories=categories
        )
        if not self.is_full:
            if threading.get_ident() != self._thread and kind != "counter" and not is_on_timeline:
                mark.thread = threading.get_native_id()
                self.thread_names[mark.thread] = storable(threading.current_thread().name)
            self.marks.append(mark)
        return mark

    def open(self, label: SpanLabel, at: int, is_now: bool = True, is_on_timeline: bool = False) -> Mark:
        """Begins a mark on this thread's track.

        The timeline's spans all go on the training thread's, though a hook may begin one on autograd's.
        """
        is_anchored = is_now and label.kind != "event" and threading.get_ident() == self._thread
        name = f"{label.name}.{label.event}" if label.event else label.name
        mark = self.add(label.kind, name, at, label.categories, is_on_timeline)
        if label.kind == "callback":
            mark.phase, mark.composer_name = PHASES[label.phase], label.composer_name
        anchor = None
        if self.session and is_anchored and not self.is_full:
            mark.anchor = next(self._anchor_numbers)
            anchor = Anchor(f"{ANCHOR}{mark.anchor}")
            anchor.__enter__()
        self._open[id(mark)] = (mark, anchor)
        return mark

    def close(self, mark: Mark, at: int) -> None:
        if (opened := self._open.pop(id(mark), None)) is not None:
            mark.end = at + self._to_wall
            if opened[1] is not None:
                opened[1].__exit__(None, None, None)

    def add_counter(self, name: str, values: dict[Any, Any], categories: tuple[str, ...]) -> None:
        if not self.is_full:
            self._counters.append((self.add("counter", name, clock.now(), categories), values))

    def stop_session(self) -> TorchSession | None:
        """Stops the session and gives it away. If that is interrupted, another call does the rest."""
        if self.modules:
            self.modules.stop()
        for key, (mark, anchor) in reversed(list(self._open.items())):
            if anchor is not None:  # one that outlives its session points into freed memory
                self._open[key] = (mark, None)
                anchor.__exit__(None, None, None)
        if session := self.session:
            session.stop()
            self.session = None
        return session

    def end_marks(self, at: int) -> list[Mark]:
        """The marks, with the open ones cut off. Tensors are read only now: that waits for the GPU."""
        for mark, _ in list(self._open.values()):
            self.close(mark, max(at, mark.start - self._to_wall))
        for mark, values in self._counters:
            mark.values = finite_numbers(values)
        return [mark for mark in self.marks if mark.kind != "counter" or mark.values]


def finite_numbers(values: dict[Any, Any]) -> dict[str, float]:
    numbers = {}
    for key, value in values.items():
        with ignoring(Exception):
            if math.isfinite(number := float(value)):
                numbers[storable(key)] = number
    return numbers
