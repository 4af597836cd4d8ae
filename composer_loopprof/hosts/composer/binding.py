"""Joining a Trainer. We are not among its callbacks, so its checkpoints know nothing of us."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ...calls import stack_from
from ...record.markers import Marker
from ...stand_ins import stand_in_for
from ..base.adapter import adapter_on
from ..base.patching import without_patches

_ENGINE = "composer.core.engine"
NO_MARKER = Marker()


def trainer_being_built(state: Any) -> Any:
    """Finds the Trainer whose constructor is running. Its State does not lead to it, but the stack does."""
    for frame in stack_from(sys._getframe()):
        owner = frame.f_locals.get("self")
        if hasattr(owner, "fit") and vars(owner).get("state") is state:
            return owner
    return None


# The EngineMarkers of each Trainer that is attached, by the id of its State.
answering: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def is_engines(method: Any) -> bool:
    """Tells whether a method is as Composer's engine defines it, and no one has overridden or wrapped it."""
    return bool(getattr(method, "__globals__", {}).get("__name__") == _ENGINE)


def engine_marker(name: str, actions: Any) -> Any:
    """Returns the marker for the caller of `Profiler.marker`, if that is Composer's engine; else None."""
    caller = sys._getframe(2)
    if caller.f_globals.get("__name__") != _ENGINE:
        return None
    # A name holds only the class. Which Trainer and which algorithm ask is known to the engine alone.
    known = caller.f_locals
    markers = answering.get(id(known["self"].state))
    return markers.marker(name, actions, known.get("algorithm")) if markers else NO_MARKER


@functools.cache
def bracketed_class(plain: Any, calls: tuple[str, ...]) -> type:
    """Returns a subclass of a Trainer's class, whose calls go through the Trainer's adapter.

    Composer fires no event on an exception, so the calls must be wrapped. Patches on the instance would
    keep it alive, and Composer closes its callbacks when the Trainer is collected.
    """

    def bracket(name: str) -> Callable[..., Any]:
        @stand_in_for(getattr(plain, name))
        def method(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            original = functools.partial(getattr(plain, name), trainer)
            adapter: Any = adapter_on(trainer)
            if adapter is None:
                return original(*args, **kwargs)
            return adapter.run_on(trainer, name, original, args, kwargs)

        return method

    def reduce(trainer: Any, protocol: int) -> Any:
        """Makes a copy or a pickle of the Trainer a plain one."""
        if plain.__reduce__ is not object.__reduce__:
            return plain.__reduce__(trainer)
        state = trainer.__getstate__() if hasattr(trainer, "__getstate__") else vars(trainer)
        return object.__new__, (plain,), without_patches(state)

    members = {name: bracket(name) for name in calls}
    members |= {"__module__": plain.__module__, "__doc__": plain.__doc__, "__reduce_ex__": reduce}
    return type(plain.__name__, (plain,), members)
