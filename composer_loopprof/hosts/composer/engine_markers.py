"""Spans for what Composer's engine runs: its events, algorithms and callbacks."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from composer import Callback, Event
from composer.callbacks import CheckpointSaver

from ...record import clock
from ...record.accounts import Account, InstanceNames
from ...record.markers import Marker
from ...record.recorder import Recorder
from ...schedule import ACTIVE_AND_SAVE, SKIP, WARMUP, ProfilerAction
from ...text import storable


class _Nothing:
    """For the engine's event markers, unless a trace handler wants them."""

    # A C function that takes any arguments and returns something false, at a third of a method's cost.
    __enter__ = __exit__ = start = finish = "".format


NOTHING = _Nothing()


class _EventSpan:
    """`event/batch` and its like. Only trace handlers see these; the timings have phases in their place."""

    def __init__(self, recorder: Recorder, name: str, actions: Any) -> None:
        self._recorder = recorder
        self._account = Account(-1, "event", name, "", 0)
        self._actions = (*map(ProfilerAction, actions), ACTIVE_AND_SAVE)
        self._is_announced = False

    def start(self) -> None:
        self.finish()  # the engine's calls are not always balanced
        recorder, key = self._recorder, id(self)
        if (call := recorder.call) is None:
            return
        recorder.open_events[key] = self._account
        if (cycle := call.tracer.cycle) and call.current.action not in (SKIP, WARMUP):
            call.tracer.event_marks[key] = cycle.open(self._account, clock.now())
        if recorder.listeners.active and call.current.action in self._actions:
            self._announce(is_start=True)

    def finish(self) -> None:
        recorder, key = self._recorder, id(self)
        if recorder.open_events.pop(key, None) is None:
            return
        tracer = recorder.call and recorder.call.tracer
        if tracer and tracer.cycle and (mark := tracer.event_marks.pop(key, None)):
            tracer.cycle.close(mark, clock.now())
        if self._is_announced:
            self._announce(is_start=False)

    def _announce(self, is_start: bool) -> None:
        self._is_announced = is_start
        self._recorder.listeners.call(
            "process_duration_event",
            name=self._account.name,
            categories=(),
            is_start=is_start,
            timestamp=self._recorder.timestamp(),
            wall_clock_time_ns=time.time_ns(),
        )


class EngineMarkers:
    def __init__(self, recorder: Recorder, state: Any, cached: dict[str, Any]) -> None:
        self._recorder, self._state, self._cached = recorder, state, cached
        self.names = InstanceNames()
        # By event, then by instance. None for a hook that the callback has not overridden: most of them.
        self._hooks: defaultdict[str, dict[int, Marker | None]] = defaultdict(dict)
        self._events: dict[str, _EventSpan] = {}

    def begin_call(self) -> None:
        self._hooks.clear()
        self._is_debugging = bool(os.environ.get("ENGINE_DEBUG"))
        for member in (*self._state.algorithms, *self._state.callbacks):
            self.names.of(member)

    def end_call(self) -> None:
        for span in reversed(self._events.values()):
            span.finish()
        self._events.clear()
        self._cached.clear()

    def finish_event(self, name: str) -> None:
        if span := self._events.get(name):
            span.finish()

    def create(self, name: str, actions: Any, engine: FrameType) -> Any:
        kind, _, rest = name.partition("/")
        if kind == "event":
            if name not in self._events:
                self._events[name] = _EventSpan(self._recorder, name, actions)
            marker = self._cached[name] = self._events[name] if self._recorder.settings.handlers else NOTHING
            return marker
        # The name holds only the class. Which instance is about to run is known to the engine alone.
        algorithm, event = engine.f_locals.get("algorithm"), rest.rpartition("/")[2]
        if algorithm is None:
            return NOTHING
        return self._hooks[event].get(id(algorithm)) or self._add("algorithm", algorithm, event)

    def run_callbacks(self, engine: Any, run: Callable[..., None], event: Any, callbacks: Any = None) -> None:
        """Makes the engine's calls. Its own loop asks for a marker for every hook, about 90 times a step."""
        recorder, timeline = self._recorder, self._recorder.timeline
        if callbacks is None or type(event) is not Event or timeline.thread != get_ident():
            return run(event, callbacks)
        hooks = self._hooks[event._value_]
        for callback in callbacks:
            if self._is_debugging:  # otherwise it formats a line and drops it
                engine._debug_log(event, f"Running callback {type(callback).__name__}")
            key = id(callback)
            marker = hooks[key] if key in hooks else self._add("callback", callback, event._value_)
            if marker is None:
                callback.run_event(event, engine.state, engine.logger)
            elif recorder.listeners.active:
                with marker:
                    callback.run_event(event, engine.state, engine.logger)
            else:
                span = timeline.enter(marker._account)
                try:
                    callback.run_event(event, engine.state, engine.logger)
                finally:
                    timeline.leave(span)

    def _add(self, kind: str, instance: Any, event: str) -> Marker | None:
        name, marker = self.names.of(instance), None
        if not (kind == "callback" and _inherits(instance, "run_event", event)):
            phase = "checkpoint" if isinstance(instance, CheckpointSaver) else "callbacks"
            account = self._recorder.accounts.get("callback", name, event, phase)
            class_name = storable(type(instance).__name__)
            account.composer_name = f"{kind}/{class_name}/event/{event}"
            account.categories = (event, class_name)
            marker = Marker(self._recorder, account)
        self._hooks[event][id(instance)] = marker
        return marker


def _inherits(callback: Any, *methods: str) -> bool:
    return all(
        getattr(getattr(callback, name, None), "__func__", None) is getattr(Callback, name)
        for name in methods
    )
