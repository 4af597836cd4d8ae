"""Spans for what Composer's engine runs: its events, algorithms and callbacks."""

import os
from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from typing import Any

from composer import Event
from composer.callbacks import CheckpointSaver

from ...record.labels import SpanLabel
from ...record.markers import Marker
from ...record.recorder import Recorder
from ...record.recording import Recording
from ...schedule import ACTIVE_AND_SAVE, ProfilerAction
from ...text import storable
from ...tracing.listeners import Listeners
from ..base.callbacks import Names, is_own
from .binding import NO_MARKER, is_engines


class _EventSpan:
    """`event/batch` and its like. Only trace handlers see these; the timings have phases in their place."""

    def __init__(self, recording: Recording, listeners: Listeners, name: str, actions: Any) -> None:
        self._recording, self._listeners = recording, listeners
        self._label = SpanLabel(-1, "event", name, "", 0)
        self._actions = (*map(ProfilerAction, actions), ACTIVE_AND_SAVE)
        self._is_announced = False

    def start(self) -> None:
        self.finish()  # the engine's calls are not always balanced
        self._recording.tracer.open_trainer_span(self._label, self._recording.current.action)
        if self._recording.current.action in self._actions:
            self._announce(is_start=True)

    def finish(self) -> None:
        self._recording.tracer.close_trainer_span(self._label)
        if self._is_announced:
            self._announce(is_start=False)

    def _announce(self, is_start: bool) -> None:
        self._is_announced = is_start
        self._listeners.announce("process_duration_event", self._label.name, (), is_start=is_start)


class EngineMarkers:
    """Answers one Trainer's engine. `on_load` is called when that starts or ends loading its checkpoint."""

    def __init__(self, recorder: Recorder, state: Any, on_load: Callable[[], None]) -> None:
        self._recorder, self._state, self._on_load = recorder, state, on_load
        self._listeners, self._labels = recorder.listeners, recorder.labels
        self._handlers = recorder.settings.handlers
        self._names = Names()
        self._recording: Recording | None = None
        # By event, then by instance. None for a hook that the callback has not overridden: most of them.
        self._hooks: defaultdict[str, dict[int, Marker | None]] = defaultdict(dict)
        self._events: dict[str, _EventSpan] = {}

    def begin_recording(self, recording: Recording) -> None:
        self._recording = recording
        self._hooks.clear()
        self._is_debugging = bool(os.environ.get("ENGINE_DEBUG"))

    def end_call(self) -> None:
        for span in reversed(self._events.values()):
            span.finish()
        self._events.clear()
        self._recording = None

    def finish_event(self, name: str) -> None:
        if span := self._events.get(name):
            span.finish()

    def name_of(self, member: Any) -> str:
        if member not in self._names:
            self._names.update([*self._state.algorithms, *self._state.callbacks, member])
            self._hooks.clear()  # the ids of those that have left may be used again
        return self._names[member]

    def marker(self, name: str, actions: Any, algorithm: Any) -> Any:
        """Returns the marker that the engine asks for, for an event or for an algorithm."""
        if self._recording is None:
            if name == "event/load":
                self._on_load()
            return NO_MARKER
        if name.startswith("event/"):
            if self._handlers and name not in self._events:
                self._events[name] = _EventSpan(self._recording, self._listeners, name, actions)
            return self._events.get(name, NO_MARKER)
        if algorithm is None:
            return NO_MARKER
        event = name.rpartition("/")[2]
        timer = self._hooks[event].get(id(algorithm)) or self._add("algorithm", algorithm, event)
        return timer or NO_MARKER

    def run_event(self, engine: Any, run: Callable[[Any], Any], event: Any) -> Any:
        """Runs an event as the engine does, less the marker around it, which only trace handlers would see.

        Working out that marker takes the engine over half a millisecond a step, more than all our timing.
        """
        if self._handlers or event is Event.INIT or engine._is_closed or not is_engines(run):
            return run(event)
        engine._debug_log(event, "Running event")
        engine._assert_dataloader_and_duration_set(engine.state, event)
        traces = engine._run_algorithms(event)
        engine._run_nonlogger_callbacks(event)
        engine._run_loggers(event)
        return traces

    def run_callbacks(self, engine: Any, run: Callable[..., None], event: Any, callbacks: Any = None) -> None:
        """Runs an event's callbacks in the engine's place, and times those that have a hook for it.

        The engine would ask for a marker for every callback at every event, which is about 90 times a step.
        """
        if callbacks is None or type(event) is not Event or self._recorder.timeline.thread != get_ident():
            return run(event, callbacks)
        name = event.value
        for callback in callbacks:
            if self._is_debugging:  # otherwise it formats a line and drops it
                engine._debug_log(event, f"Running callback {type(callback).__name__}")
            hooks, key = self._hooks[name], id(callback)
            timer = hooks[key] if key in hooks else self._add("callback", callback, name)
            if timer is None:
                callback.run_event(event, engine.state, engine.logger)
            else:
                with timer:
                    callback.run_event(event, engine.state, engine.logger)

    def _add(self, kind: str, instance: Any, event: str) -> Marker | None:
        name, timer = self.name_of(instance), None
        hooks = (is_own(instance, hook, ("composer",), ("Callback",)) for hook in ("run_event", event))
        if kind == "algorithm" or any(hooks):
            phase = "checkpoint" if isinstance(instance, CheckpointSaver) else "callbacks"
            label = self._labels.get("callback", name, event, phase)
            class_name = storable(type(instance).__name__)
            label.composer_name = f"{kind}/{class_name}/event/{event}"
            label.categories = (event, class_name)
            timer = Marker(self._recorder, label)
        self._hooks[event][id(instance)] = timer
        return timer
