"""Joining a Trainer. We are not among its callbacks, so its checkpoints know nothing of us."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from composer import Engine, Event

from ...faults import log
from ...record.job import Job
from ...record.recorder import Recorder
from ..seams import require
from .engine_markers import NOTHING, EngineMarkers
from .loop import SEAMS, Loop
from .uploads import upload

_ENGINE = "composer.core.engine"
_CALLS = ("fit", "eval", "predict")


class Binding:
    def __init__(self, recorder: Recorder, trainer: Any, cached_markers: dict[str, Any]) -> None:
        require(trainer, *_CALLS, *SEAMS, "state._dataloader")
        require(Engine, "_run_callbacks", "_debug_log")
        self._recorder = recorder
        # Weak, because Composer closes its callbacks when the Trainer is collected.
        self._trainer = weakref.ref(trainer)
        self._state = state = trainer.state
        self._job: Job | None = None
        self._loop: Loop | None = None
        self.markers = EngineMarkers(recorder, state, cached_markers)
        self._setup_events = iter([(Event.INIT, Event.BEFORE_LOAD), (Event.AFTER_LOAD,)])
        self._close_handlers: Callable[[], object] = lambda: None
        self.plain_class = getattr(type(trainer), "_plain_class", type(trainer))
        trainer._loopprof = self
        trainer.__class__ = _bracketed(self.plain_class)  # type: ignore[arg-type]

    def marker(self, name: str, actions: Any, caller: FrameType) -> Any:
        """What Composer's engine asks for; None if the caller is a user."""
        if caller.f_globals.get("__name__") != _ENGINE:
            return None
        if self._loop:
            return self.markers.create(name, actions, caller)
        if name == "event/load":
            self.set_up_handlers()
        return NOTHING

    def set_up_handlers(self) -> None:
        trainer, listeners = self._trainer(), self._recorder.listeners
        assert trainer
        for event in next(self._setup_events, ()):
            if event is Event.INIT:
                listeners.use(self._recorder.settings.handlers)
                self._close_handlers = weakref.finalize(
                    trainer, _close, listeners, self._state, trainer.logger
                )
            listeners.call("run_event", event, self._state, trainer.logger)

    @contextmanager
    def call(self, trainer: Any, name: str) -> Iterator[None]:
        if self._loop:
            with self._loop.nested_call():
                yield
            return
        with self._recorder.recording(self._describe(trainer), name != "fit") as call, ExitStack() as stack:
            if call:
                with self._recorder.faults.guard("hooking into Composer"):
                    stack.callback(self._unhook)
                    self.markers.begin_call()
                    self._loop = Loop(self._recorder, call, trainer, self.markers, stack)
            yield

    def _unhook(self) -> None:
        self._loop = None
        self.markers.end_call()

    def _describe(self, trainer: Any) -> Job:
        state = self._state
        if self._job is None:
            if trainer.python_log_level and log.level == logging.NOTSET:
                log.setLevel(trainer.python_log_level.upper())
            self._job = Job(
                "composer",
                state.run_name,
                resumed=int(state.timestamp.batch) > 0,
                first_step=int(state.timestamp.batch),
                device=torch.device("cuda" if state.device.name == "gpu" else "cpu"),
                timestamp=lambda: state.timestamp,
                upload=functools.partial(upload, trainer.logger, state),
            )
        return self._job


def _close(listeners: Any, state: Any, logger: Any) -> None:
    listeners.call("close", state, logger)
    listeners.call("post_close")


@functools.cache
def _bracketed(plain: type) -> type:
    """The Trainer's class, with its calls bracketed: Composer fires no event on an exception.

    Wrapping on the instance would either keep it alive or lose it in `Trainer(...).fit()`.
    """

    def bracket(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(plain, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            with self._loopprof.call(self, name):
                return getattr(plain, name)(self, *args, **kwargs)

        return method

    def close(self: Any) -> Any:
        self._loopprof._close_handlers()
        return plain.close(self)  # type: ignore[attr-defined]

    members = {
        "__module__": plain.__module__,
        "__doc__": plain.__doc__,
        "_plain_class": plain,
        "close": close,
    }
    return type(plain.__name__, (plain,), {**members, **{name: bracket(name) for name in _CALLS}})
