"""Named spans, instants and counters of the user's."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from torch.compiler import is_dynamo_compiling

from ..schedule import ACTIVE, ACTIVE_AND_SAVE, SKIP, WARMUP, ProfilerAction
from ..text import storable
from .accounts import PHASE, Account
from .cycle import Cycle, finite_numbers
from .timeline import Span

if TYPE_CHECKING:
    from .recorder import Recorder

DEFAULT_ACTIONS = (WARMUP, ACTIVE, ACTIVE_AND_SAVE)
MAX_OPEN = 1_000


class _Open(Struct, gc=False, eq=False):
    owner: object  # the asyncio task, or else the thread
    span: Span
    is_phase: bool
    cycle: Cycle | None
    is_announced: bool


class Marker:
    """Get one from `profiler.marker(name)`. Where it cannot record, it does nothing.

    with profiler.marker("decode"):
        ...

    @profiler.marker("augment")
    def augment(image): ...
    """

    def __init__(
        self,
        recorder: "Recorder | None" = None,
        account: Account = PHASE["other"],
        actions: Iterable[ProfilerAction] = DEFAULT_ACTIONS,
        record_instant_on_start: bool = False,
        record_instant_on_finish: bool = False,
    ) -> None:
        self.name = account.composer_name or account.name
        self.record_instant_on_start = record_instant_on_start
        self.record_instant_on_finish = record_instant_on_finish
        self._recorder, self._account = recorder, account
        self._actions = tuple(map(ProfilerAction, actions))
        self._open: list[_Open] = []

    @property
    def categories(self) -> tuple[str, ...]:
        return self._account.categories

    @categories.setter
    def categories(self, categories: Iterable[str]) -> None:
        if self._account.kind != "phase":
            self._account.categories = tuple(map(storable, categories))

    def start(self) -> None:
        if is_dynamo_compiling() or (recorder := self._recorder) is None or (call := recorder.call) is None:
            return
        if len(self._open) >= MAX_OPEN:
            recorder.faults.warn(
                "open markers", f"{self.name} was started {MAX_OPEN:,} times and not finished."
            )
            recorder.timeline.open_markers.discard(self._open.pop(0).span)
        account, timeline, owner = self._account, recorder.timeline, _task_or_thread()
        is_in_loop = get_ident() == timeline.thread
        if account.kind == "phase" and not is_in_loop:  # another thread takes no time from the loop
            account = recorder.accounts.get("marker", account.name)
        is_wanted = call.current.action in self._actions
        is_announced = is_wanted and bool(recorder.listeners.active)
        if is_announced:
            self._announce("process_duration_event", is_start=True)
        if account.kind in ("phase", "callback"):
            self._open.append(_Open(owner, timeline.enter(account), True, None, is_announced))
        else:
            span = Span(account, timeline.clock())
            if is_in_loop:
                timeline.open_markers.add(span)
            if cycle := self._cycle() if is_wanted else None:
                span.anchor = cycle.open(account, span.start)
            self._open.append(_Open(owner, span, False, cycle, is_announced))
        if self.record_instant_on_start:
            self.instant()

    def finish(self) -> None:
        if is_dynamo_compiling() or (recorder := self._recorder) is None or (opened := self._take()) is None:
            return
        if recorder.call is None:
            return
        span, timeline = opened.span, recorder.timeline
        if self.record_instant_on_finish:
            self.instant()
        if opened.is_phase:
            timeline.leave(span)
        else:
            span.end = timeline.clock()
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
        if is_dynamo_compiling() or not self._is_wanted():
            return
        assert self._recorder
        if cycle := self._cycle():
            cycle.add("instant", self.name, self._recorder.timeline.clock(), self.categories)
        self._announce("process_instant_event")

    def counter(self, values: Mapping[str, Any]) -> None:
        """Values may be numbers or one-element tensors. Those that are not finite are left out."""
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

    def __call__(self, func: Callable[..., Any] | None = None) -> Any:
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
        call = self._recorder and self._recorder.call
        return bool(call and call.current.action in self._actions)

    def _cycle(self) -> Cycle | None:
        call = self._recorder and self._recorder.call
        return call.tracer.cycle if call and call.current.action not in (SKIP, WARMUP) else None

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
