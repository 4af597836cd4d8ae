"""The markers that Composer's engine asks for: one per event, and one per callback on every event."""

import time
from types import FrameType
from typing import Any

from composer import Callback
from composer.callbacks import CheckpointSaver

from ...record import clock
from ...record.accounts import Account, InstanceNames
from ...record.markers import Marker
from ...record.recorder import Recorder
from ...record.timeline import Span
from ...schedule import ACTIVE_AND_SAVE, SKIP, WARMUP, ProfilerAction
from ...words import storable


class _Nothing:
    """For hooks that a callback has not overridden: most of the engine's calls."""

    # A C function that takes any arguments and returns something false, at a third of a method's cost.
    __enter__ = __exit__ = start = finish = "".format


NOTHING = _Nothing()


class _CallbackSpan:
    """A Marker reduced to what a callback needs when no trace handler listens."""

    __slots__ = ("_account", "_open", "_timeline")

    def __init__(self, recorder: Recorder, account: Account) -> None:
        self._timeline, self._account = recorder.timeline, account
        self._open: list[Span] = []

    def __enter__(self) -> None:
        self._open.append(self._timeline.enter(self._account))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._timeline.leave(self._open.pop())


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
        self._members: list[Any] = []
        self._by_instance: dict[tuple[int, str], Any] = {}
        self._events: dict[str, _EventSpan] = {}

    def begin_call(self) -> None:
        self._members = []
        self.notice_changes()

    def end_call(self) -> None:
        for span in reversed(self._events.values()):
            span.finish()
        self._events.clear()
        self._cached.clear()

    def finish_event(self, name: str) -> None:
        if span := self._events.get(name):
            span.finish()

    def notice_changes(self) -> None:
        """A callback that is added later may share the name of one whose marker is cached."""
        members = [*self._state.algorithms, *self._state.callbacks]
        if len(members) != len(self._members) or any(
            a is not b for a, b in zip(members, self._members, strict=True)
        ):
            self._members = members
            self._cached.clear()
            self._by_instance.clear()
            for member in members:
                self.names.of(member)

    def create(self, name: str, actions: Any, engine: FrameType) -> Any:
        kind, _, rest = name.partition("/")
        if kind == "event":
            if name not in self._events:
                self._events[name] = _EventSpan(self._recorder, name, actions)
            marker = self._cached[name] = self._events[name] if self._recorder.settings.handlers else NOTHING
            return marker
        # The name holds only the class. Which instance is about to run is known to the engine alone.
        instance = engine.f_locals.get("algorithm" if kind == "algorithm" else "cb")
        if (id(instance), name) not in self._by_instance:
            marker = self._by_instance[id(instance), name] = self._for(
                instance, name, rest.rpartition("/")[2]
            )
            if sum(type(member).__name__ == type(instance).__name__ for member in self._members) == 1:
                self._cached[name] = marker
        return self._by_instance[id(instance), name]

    def _for(self, instance: Any, name: str, event: str) -> Any:
        if instance is None or (isinstance(instance, Callback) and _inherits(instance, "run_event", event)):
            return NOTHING
        phase = "checkpoint" if isinstance(instance, CheckpointSaver) else "callbacks"
        account = self._recorder.accounts.get("callback", self.names.of(instance), event, phase)
        account.composer_name, account.categories = storable(name), (event, storable(type(instance).__name__))
        return (Marker if self._recorder.listeners.active else _CallbackSpan)(self._recorder, account)


def _inherits(callback: Any, *methods: str) -> bool:
    return all(
        getattr(getattr(callback, name), "__func__", None) is getattr(Callback, name) for name in methods
    )
