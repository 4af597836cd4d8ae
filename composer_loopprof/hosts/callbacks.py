"""Timing each callback while the host's own dispatcher calls it. The registrations are never touched."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from ..record.accounts import Account
from ..record.recorder import Recorder


def is_own(instance: Any, hook: str, packages: tuple[str, ...], bases: tuple[str, ...]) -> bool:
    """Whether there is such a hook, and it is not the empty one of a base class in the host's package."""
    method = getattr(instance, hook, None)
    package = str(getattr(method, "__module__", "")).partition(".")[0]
    owner = str(getattr(method, "__qualname__", "")).partition(".")[0]
    return callable(method) and not (package in packages and owner in bases)


class Names:
    """`Log`, `Log#2`. A callback that has left is let go of: it may hold a whole set of predictions."""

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
                taken.add(name := next(name for name in numbered if name not in taken))
                self._named[key] = (member, name)


class StandIn:
    """Takes the place of the host's collection of callbacks, until the dispatcher first looks at it."""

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
    """Makes the host's dispatcher loop over its live collection through a generator.

    The time between two of its turns is one callback's. Order, late additions and removals are the host's.
    """

    def __init__(
        self, recorder: Recorder, owner: Any, attribute: str, stand_in: type[StandIn] = StandIn
    ) -> None:
        self._recorder, self._timeline = recorder, recorder.timeline
        self._attributes, self._attribute, self._stand_in = vars(owner), attribute, stand_in(self)
        self._real: Any = None
        self._event: Any = None
        self._names = Names()
        # By event and id. Each plan comes with its member, or the id could be reused.
        self._plans: defaultdict[Any, dict[int, tuple[Any, Account | None, Any]]] = defaultdict(dict)

    def run(self, event: Any, dispatcher: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        attributes, attribute, stand_in = self._attributes, self._attribute, self._stand_in
        self._real, self._event, attributes[attribute] = attributes[attribute], event, stand_in
        try:
            return dispatcher(*args, **kwargs)
        finally:
            if attributes[attribute] is stand_in:
                self.give_back()

    def give_back(self) -> Any:
        self._attributes[self._attribute] = self._real
        return self._real

    def each(self, members: Any) -> Iterator[Any]:
        event, timeline = self._event, self._timeline
        plans = self._plans[event]
        span = None
        try:
            for member in members:
                plan = plans.get(id(member))
                # Neither planning nor an untimed member counts for the callback before.
                if span is not None and (plan is None or plan[1] is None):
                    timeline.leave(span)
                    span = None
                given, account, _ = plan or self._learn(member, members, event)
                if account is not None:
                    span = timeline.enter(account) if span is None else timeline.switch(span, account)
                yield given
        finally:
            if span is not None:
                timeline.leave(span)

    def _learn(self, member: Any, members: Any, event: Any) -> tuple[Any, Account | None, Any]:
        with self._recorder.faults.guard("timing a callback"):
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

    def plan(self, member: Any, name: str, event: Any) -> tuple[Any, Account | None]:
        """What the dispatcher is given in the member's place, and the account to charge, if any."""
        raise NotImplementedError

    def account(self, name: str, event: str, saves_checkpoints: bool = False) -> Account:
        phase = "checkpoint" if saves_checkpoints else "callbacks"
        return self._recorder.accounts.get("callback", name, event, phase)


def is_a(instance: Any, *class_names: str) -> bool:
    """By name, because an adapter imports nothing of its host."""
    return any(kind.__name__ in class_names for kind in type(instance).__mro__)
