"""Named spans, instants and counters of the user's."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from threading import get_ident
from typing import Any, TypeVar, overload

import torch
from msgspec import Struct
from torch.compiler import is_dynamo_compiling

from ..schedule import ACTIVE, ACTIVE_AND_SAVE, SKIP, WARMUP, ProfilerAction
from ..text import storable
from ..tracing.cycle import Cycle, finite_numbers
from . import clock
from .labels import PHASE, SpanLabel
from .recorder import Recorder
from .timeline import Span

DEFAULT_ACTIONS = (WARMUP, ACTIVE, ACTIVE_AND_SAVE)
MAX_OPEN = 1_000

Function = TypeVar("Function", bound=Callable[..., Any])


class _Open(Struct, gc=False, eq=False):
    owner: object  # the asyncio task, or else the thread
    span: Span
    is_phase: bool
    cycle: Cycle | None
    is_announced: bool


class Marker:
    """Times a piece of your code in every step. Get one from `profiler.marker(name)`.

    It has its own row in the report, and takes no time from its phase. It is a context manager and a
    decorator, and works recursively and in threads.

    It does nothing outside a call such as `fit()`, in a loader's worker, and in code that `torch.compile` has
    compiled. In such code, use the decorator or `with profiler.marker(name):`, because torch 2.7 breaks the
    graph at a `with` on any object that was made earlier.

    Example:
        >>> with profiler.marker("decode"):
        ...     image = decode(data)
        >>> @profiler.marker("augment")
        ... def augment(image): ...
    """

    def __init__(
        self,
        recorder: Recorder | None = None,
        label: SpanLabel = PHASE["other"],
        actions: Iterable[ProfilerAction] = DEFAULT_ACTIONS,
        record_instant_on_start: bool = False,
        record_instant_on_finish: bool = False,
    ) -> None:
        self.name = label.composer_name or label.name
        self.record_instant_on_start = record_instant_on_start
        self.record_instant_on_finish = record_instant_on_finish
        self._recorder, self._label = recorder, label
        self._actions = tuple(map(ProfilerAction, actions))
        self._open: list[_Open] = []

    @property
    def categories(self) -> tuple[str, ...]:
        """The categories under which the trace and the handlers show it."""
        return self._label.categories

    @categories.setter
    def categories(self, categories: Iterable[str]) -> None:
        if self._label.kind != "phase":
            self._label.categories = tuple(map(storable, categories))

    def start(self) -> None:
        """Begins a span, which lasts until `finish`."""
        if is_dynamo_compiling() or not (recorder := self._recorder) or not (recording := recorder.recording):
            return
        if len(self._open) >= MAX_OPEN:
            recorder.faults.warn(
                "open markers", f"{self.name} was started {MAX_OPEN:,} times and not finished."
            )
            recorder.timeline.open_markers.discard(self._open.pop(0).span)
        label, timeline, owner = self._label, recorder.timeline, _task_or_thread()
        is_in_loop = get_ident() == timeline.thread
        if label.kind == "phase" and not is_in_loop:  # another thread takes no time from the loop
            label = recorder.labels.get("marker", label.name)
        is_wanted = recording.current.action in self._actions
        is_announced = is_wanted and bool(recorder.listeners.active)
        if is_announced:
            self._announce("process_duration_event", is_start=True)
        if label.kind in ("phase", "callback"):
            self._open.append(_Open(owner, timeline.enter(label), True, None, is_announced))
        else:
            span = Span(label, clock.now())
            if is_in_loop:
                timeline.open_markers.add(span)
            if cycle := self._cycle() if is_wanted else None:
                span.anchor = cycle.open(label, span.start)
            self._open.append(_Open(owner, span, False, cycle, is_announced))
        if self.record_instant_on_start:
            self.instant()

    def finish(self) -> None:
        """Ends the span that `start` began last. With no span open, it does nothing."""
        if is_dynamo_compiling() or (recorder := self._recorder) is None or (opened := self._take()) is None:
            return
        if recorder.recording is None:
            return
        span, timeline = opened.span, recorder.timeline
        if self.record_instant_on_finish:
            self.instant()
        if opened.is_phase:
            timeline.leave(span)
        else:
            span.end = clock.now()
            timeline.open_markers.discard(span)
            span.own += span.end - span.start
            for outer in reversed(self._open):  # under recursion, each moment counts once
                if outer.owner == opened.owner:
                    outer.span.own -= span.end - span.start
                    break
            timeline.row.add(span)
            if opened.cycle:
                opened.cycle.close(span.anchor, span.end)
        if opened.is_announced:
            self._announce("process_duration_event", is_start=False)

    def instant(self) -> None:
        """Marks this moment in the trace, if the step is traced.

        Example:
            >>> profiler.marker("cache miss").instant()
        """
        if is_dynamo_compiling() or not self._is_wanted():
            return
        if cycle := self._cycle():
            cycle.add("instant", self.name, clock.now(), self.categories)
        self._announce("process_instant_event")

    def counter(self, values: Mapping[str, Any]) -> None:
        """Adds values to a graph in the trace, if the step is traced.

        Args:
            values: Numbers or one-element tensors, by name. Tensors are read when the cycle ends. Other
                values, and those that are not finite, are left out.

        Example:
            >>> profiler.marker("queue").counter({"length": len(queue)})
        """
        if is_dynamo_compiling() or not self._is_wanted():
            return
        assert self._recorder
        with self._recorder.faults.guard(f"the counter {self.name}"):
            kept = {
                key: value.detach().clone() if isinstance(value, torch.Tensor) else value
                for key, value in values.items()
                if not isinstance(value, torch.Tensor) or value.numel() == 1
            }
            if cycle := self._cycle():
                cycle.add_counter(self.name, kept, self.categories)
            if self._recorder.listeners.active:
                self._announce("process_counter_event", values=finite_numbers(kept))

    def __enter__(self) -> "Marker":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()

    @overload
    def __call__(self, func: Function) -> Function: ...
    @overload
    def __call__(self, func: None = None) -> "Marker": ...
    def __call__(self, func: Callable[..., Any] | None = None) -> Any:
        """Returns the function, with each of its calls timed."""
        if func is None:  # used as @marker()
            return self
        if inspect.iscoroutinefunction(func):

            async def awaited(*args: Any, **kwargs: Any) -> Any:
                with self:
                    return await func(*args, **kwargs)

            return functools.wraps(func)(awaited)

        def called(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return func(*args, **kwargs)
            with self:
                return func(*args, **kwargs)

        return functools.wraps(func)(called)

    def __reduce__(self) -> tuple[Any, ...]:
        return Marker, ()  # a dataset may carry one into a spawned worker

    def __deepcopy__(self, memo: object) -> "Marker":
        return self

    def _take(self) -> _Open | None:
        """Takes this task's or thread's latest start, or else the latest that it may finish for another."""
        owner, latest_first = _task_or_thread(), self._open[::-1]
        own = [opened for opened in latest_first if opened.owner == owner]
        if not own and self._recorder and get_ident() != self._recorder.timeline.thread:
            latest_first = [opened for opened in latest_first if not opened.is_phase]
        for opened in own or latest_first:
            try:
                self._open.remove(opened)
            except ValueError:  # another thread took it
                continue
            return opened
        return None

    def _is_wanted(self) -> bool:
        recording = self._recorder and self._recorder.recording
        return bool(recording and recording.current.action in self._actions)

    def _cycle(self) -> Cycle | None:
        if not self._recorder or not (recording := self._recorder.recording):
            return None
        return None if recording.current.action in (SKIP, WARMUP) else recording.tracer.cycle

    def _announce(self, method: str, **details: Any) -> None:
        if self._recorder:
            self._recorder.listeners.announce(method, self.name, self.categories, **details)


def _task_or_thread() -> object:
    """Tasks that share a thread run side by side, as threads do."""
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or get_ident()


class CompiledMarker(Marker):
    """What compiled code gets. Dynamo enters only a context manager whose construction it has followed."""

    def __init__(self) -> None:
        self._recorder = None
