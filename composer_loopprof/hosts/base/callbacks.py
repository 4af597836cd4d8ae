"""Timing each callback while the trainer's own dispatcher calls it. The registrations are never touched."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from ...record.labels import SpanLabel
from ...record.recorder import Recorder
from ...record.timeline import Span


def is_own(instance: Any, hook: str, packages: tuple[str, ...], bases: tuple[str, ...]) -> bool:
    """Whether there is such a hook, and it is not the empty one of a base class in the trainer's package."""
    method = getattr(instance, hook, None)
    package = str(getattr(method, "__module__", "")).partition(".")[0]
    owner = str(getattr(method, "__qualname__", "")).partition(".")[0]
    return callable(method) and not (package in packages and owner in bases)


class Names:
    """Tells callbacks of one name apart: `Log`, `Log#2`. One that has left is let go of."""

    def __init__(
        self,
        name_of: Callable[[Any], str] = lambda member: type(member).__name__,
        key: Callable[[Any], int] = id,
    ) -> None:
        self._name_of, self._key = name_of, key
        self._named: dict[int, tuple[Any, str]] = {}

    def __contains__(self, member: Any) -> bool:
        return self._key(member) in self._named

    def __getitem__(self, member: Any) -> str:
        return self._named[self._key(member)][1]

    def update(self, members: Iterable[Any]) -> None:
        present = {self._key(member): member for member in members}
        self._named = {key: named for key, named in self._named.items() if key in present}
        taken = {name for _, name in self._named.values()}
        for key, member in present.items():
            if key not in self._named:
                base = self._name_of(member)
                numbered = (base if number == 1 else f"{base}#{number}" for number in count(1))
                name = next(name for name in numbered if name not in taken)
                taken.add(name)
                self._named[key] = (member, name)


class StandIn:
    """Takes the place of the trainer's collection of callbacks, until the dispatcher first looks at it."""

    def __init__(self, dispatch: "Dispatch") -> None:
        self.dispatch = dispatch

    def __iter__(self) -> Iterator[Any]:
        return self.dispatch.each(self.dispatch.give_back())

    # A subclass's dispatcher may use the collection in another way. Its callbacks then go untimed.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dispatch.give_back(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.dispatch.give_back()[key]

    def __contains__(self, item: Any) -> bool:
        return item in self.dispatch.give_back()

    def __len__(self) -> int:
        return len(self.dispatch.give_back())


class Dispatch:
    """Makes the trainer's dispatcher loop over its live collection through a generator.

    The time between two of its turns is one callback's. Order, late additions and removals are the trainer's.
    """

    def __init__(
        self, recorder: Recorder, owner: Any, attribute: str, stand_in: type[StandIn] = StandIn
    ) -> None:
        self._timeline, self._labels, self._faults = recorder.timeline, recorder.labels, recorder.faults
        self._attributes, self._attribute, self._stand_in = vars(owner), attribute, stand_in(self)
        self._real: Any = None
        self._event: Any = None
        self._span: Span | None = None  # of the callback that is running
        self._names = Names()
        # By event and id. Each plan comes with its member, or the id could be reused.
        self._plans: defaultdict[Any, dict[int, tuple[Any, SpanLabel | None, Any]]] = defaultdict(dict)

    def run(self, event: Any, dispatcher: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the trainer's dispatcher for one event. A callback may do so again."""
        outer_span, self._span = self._span, None
        self._real, self._event = self._attributes[self._attribute], event
        self._attributes[self._attribute] = self._stand_in
        try:
            return dispatcher(*args, **kwargs)
        finally:
            self._leave()  # not in `each`: a `finally` there would run as a finaliser, and swallow a Ctrl-C
            self._span = outer_span
            if self._attributes[self._attribute] is self._stand_in:
                self.give_back()

    def give_back(self) -> Any:
        self._attributes[self._attribute] = self._real
        return self._real

    def each(self, members: Any) -> Iterator[Any]:
        event = self._event
        for member in members:
            given, label, _ = self._plans[event].get(id(member)) or self._learn(member, members, event)
            if label is not None:
                self._span = self._timeline.enter(label)
            yield given
            self._leave()

    def _leave(self) -> None:
        if self._span is not None:
            self._timeline.leave(self._span)
            self._span = None

    def _learn(self, member: Any, members: Any, event: Any) -> tuple[Any, SpanLabel | None, Any]:
        with self._faults.guard("timing a callback"):
            if member not in (names := self.names(event)):
                names.update(members)
                for other, plans in self._plans.items():
                    if self.names(other) is names:
                        plans.clear()
            plan = self._plans[event][id(member)] = (*self.plan(member, names[member], event), member)
            return plan
        return member, None, member

    def names(self, event: Any) -> Names:
        return self._names

    def plan(self, member: Any, name: str, event: Any) -> tuple[Any, SpanLabel | None]:
        """What the dispatcher is given in the member's place, and the label to charge, if any."""
        raise NotImplementedError

    def label(self, name: str, event: str, saves_checkpoints: bool = False) -> SpanLabel:
        phase = "checkpoint" if saves_checkpoints else "callbacks"
        return self._labels.get("callback", name, event, phase)


def is_a(instance: Any, *class_names: str) -> bool:
    """Like `isinstance`, but by name, because an adapter imports nothing of its trainer."""
    return any(kind.__name__ in class_names for kind in type(instance).__mro__)
