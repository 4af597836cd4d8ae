"""PyTorch-Ignite. One engine is one stream, and one iteration is one step."""

import functools
import inspect
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import Any

from ..record.labels import SpanLabel
from ..record.recorder import Recorder
from .base.adapter import DATA, Adapter
from .base.callbacks import Dispatch, Names, StandIn, is_a
from .base.patching import timed

# Ignite calls iter() or next() on the loader once the handlers of these are done.
_BEFORE_DATA = {"EPOCH_STARTED", "GET_BATCH_STARTED", "DATALOADER_STOP_ITERATION", "TERMINATE_SINGLE_EPOCH"}
_IN_A_STEP = {"GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "ITERATION_STARTED", "ITERATION_COMPLETED"}
_CUT_SHORT = {"EXCEPTION_RAISED", "INTERRUPT", "TERMINATE", "TERMINATE_SINGLE_EPOCH"}
_AFTER_BATCHES = {"EPOCH_STARTED", "EPOCH_COMPLETED", "COMPLETED"}

_engines: "weakref.WeakSet[Ignite]" = weakref.WeakSet()


class Ignite(Adapter):
    NAME = "Ignite"
    TAKES_MODEL = True
    CALLS = ("run",)
    REQUIRES = ("_fire_event", "_process_function", "_event_handlers", "_handler_wrapper", "state.iteration")

    def hook(self, method: str, kwargs: dict[str, Any]) -> None:
        _engines.add(self)
        function = getattr(self.trainer._process_function, "__name__", "")
        recording = self.recorder.recording
        is_nested = recording is not None and len(recording.passes) > 1
        self._trains = not is_nested and not re.search("eval|valid|infer|predict", function)
        self.stream = self.stream or ("train" if self._trains else self._free_name())
        self._is_started = False
        self._handlers = _Handlers(self.recorder, self.trainer)
        self._processing = self.profiler.marker("process_function")
        self.patch(self.trainer, "_fire_event", self._fire)
        self.patch(self.trainer, "_process_function", self._process)

    def _free_name(self) -> str:
        taken = {other.stream for other in list(_engines) if other.profiler is self.profiler}
        return next(name for n in count(1) if (name := "eval" if n == 1 else f"eval#{n}") not in taken)

    def _start(self, first_event: str) -> None:
        """Only now has `run()` decided whether to resume. After an interrupt, any event may come first."""
        self._is_started, self._has_epoch = True, first_event not in ("STARTED", "EPOCH_STARTED")
        with self.guard():
            state = self.trainer.state
            self.start(self.stream, resumed=state.iteration > 0, first_step=int(state.iteration))
            done = state.iteration - 1 if first_event == "ITERATION_STARTED" else state.iteration
            epoch = state.epoch if first_event == "STARTED" else state.epoch - 1
            self._open(epoch, done, done % (state.epoch_length or 1))
            self._expect_handlers()
            self.stack.callback(self._expect_handlers)

    def _open(self, epoch: int, first_step: int, first_batch: int = 0) -> None:
        state = self.trainer.state
        place = {"epoch": epoch, "first_step": first_step, "first_batch": first_batch}
        if self._trains:
            place |= {"max_steps": getattr(state, "max_iters", 0), "max_epochs": state.max_epochs}
        self.open_pass(str(self.stream), state.dataloader, length=state.epoch_length, **place)

    def _expect_handlers(self) -> None:
        with self.faults.guard("listing the handlers"):
            if self.recording:
                for label in self._handlers.labels():
                    self.recording.expect(str(self.stream), label)

    def _fire(self, fire: Callable[..., Any], /, event_name: Any, *args: Any, **kwargs: Any) -> None:
        name = getattr(event_name, "_name_", event_name)
        if not self._is_started:
            self._start(name)
        if self.pass_ is None or not self.is_recording:
            return fire(event_name, *args, **kwargs)
        is_the_loops = not self.events_running
        if is_the_loops and name not in _IN_A_STEP:
            self._between_steps(name)
        elif is_the_loops and (self.pass_.step is None or name == "GET_BATCH_COMPLETED"):
            self.begin_step()
        self.events_running += 1
        try:
            # Never indexed: a key for EXCEPTION_RAISED swallows errors.
            if self.trainer._event_handlers.get(event_name):
                self._handlers.run(name, fire, (event_name, *args), kwargs)
            else:
                fire(event_name, *args, **kwargs)
        finally:
            self.events_running -= 1
        if is_the_loops and name == "ITERATION_COMPLETED":
            self.end_batch()
        elif is_the_loops and name in _BEFORE_DATA:
            self.switch(DATA)

    def _between_steps(self, name: str) -> None:
        self.switch(None)
        if name in _CUT_SHORT:
            self.cut_step_short()
        elif name in _AFTER_BATCHES:
            self.end_batches()  # the last fetch from a loader of unknown length is still open
        if name == "EPOCH_STARTED":
            if self._has_epoch:  # the first epoch shares its pass with the handlers of STARTED
                self._open(self.trainer.state.epoch - 1, self.trainer.state.iteration)
            self._has_epoch = True

    def _process(self, process: Callable[..., Any], engine: Any, batch: Any) -> Any:
        if not self._is_started:
            self._start("ITERATION_STARTED")
        if self.pass_ is None or not self.is_recording:
            return process(engine, batch)
        if self.pass_.step is None:
            self.begin_step()
        self.got_batch(batch)
        self.events_running += 1
        try:
            with self._processing:
                return process(engine, batch)
        finally:
            self.events_running -= 1


class _ByEvent(StandIn):
    def __getitem__(self, event: Any) -> Any:
        dispatch = self.dispatch
        return dispatch.each(dispatch.give_back()[event])

    def __iter__(self) -> Any:
        return iter(self.dispatch.give_back())


class _Handlers(Dispatch):
    """A member is one of Ignite's (function, args, kwargs) entries."""

    def __init__(self, recorder: Recorder, engine: Any) -> None:
        super().__init__(recorder, engine, "_event_handlers", _ByEvent)
        self._engine = engine
        # Removing a handler rebuilds the other entries, but each keeps its own dict of kwargs.
        self._by_event: defaultdict[str, Names] = defaultdict(
            lambda: Names(_name_of, lambda entry: id(entry[2]))
        )

    def names(self, event: Any) -> Names:
        return self._by_event[event]

    def labels(self) -> list[SpanLabel]:
        labels = []
        for event, entries in list(self._engine._event_handlers.items()):
            names = self.names(name := getattr(event, "_name_", event))
            names.update(entries)
            labels += [self._label_of(entry, names[entry], name) for entry in entries]
        return labels

    def _label_of(self, entry: Any, name: str, event: str) -> SpanLabel:
        return self.label(name, event, saves_checkpoints=is_a(_innermost(entry[0]), "Checkpoint"))

    def plan(self, member: Any, name: str, event: Any) -> tuple[Any, SpanLabel | None]:
        label = self._label_of(member, name, event)
        if not (parts := _filter_parts(member[0])):
            return member, label
        # Ignite's own filter around the timed handler, so that only real calls count.
        handler = functools.partial(timed, self._timeline, label, parts["handler"])
        filtered = self._engine._handler_wrapper(handler, parts["event_name"], parts["event_filter"])
        return (filtered, *member[1:]), None


def _filter_parts(handler: Any) -> dict[str, Any]:
    if inspect.isfunction(handler) and hasattr(handler, "_parent"):
        cells = dict(zip(handler.__code__.co_freevars, handler.__closure__ or (), strict=True))
        if cells.keys() >= {"handler", "event_name", "event_filter"}:
            return {name: cell.cell_contents for name, cell in cells.items()}
    return {}


def _innermost(handler: Any) -> Any:
    handler = _filter_parts(handler).get("handler", handler)
    while isinstance(handler, functools.partial):
        handler = handler.func
    return handler


def _name_of(entry: Any) -> str:
    handler = _innermost(entry[0])
    if inspect.ismethod(handler) and not isinstance(handler.__self__, type):
        return f"{type(handler.__self__).__name__}.{handler.__name__}"
    name = getattr(handler, "__qualname__", type(handler).__name__).rpartition("<locals>.")[2]
    if name.endswith("<lambda>"):
        code = inspect.unwrap(handler).__code__
        return f"<lambda> at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return name


ADAPTER = Ignite
