"""Replacing a method on one object, reversibly. Its class stays as it is."""

import functools
import inspect
import operator
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

from ...record.labels import SpanLabel
from ...record.timeline import Timeline

# The attribute under which a trainer holds its adapter.
ADAPTER_ATTRIBUTE = "_loopprof"
_ABSENT = object()


class _Patch(functools.partial):
    """Pickles, copies and inspects as the method that it hides, so a saved object holds nothing of ours."""

    owner: Any
    name: str
    before: Any  # the instance's own attribute of that name, if it had one
    __wrapped__: Any

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":
            return inspect.signature(self.__wrapped__)
        if name in ("__self__", "__func__", "__code__", "__defaults__", "__kwdefaults__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        if self.before is _ABSENT:
            return getattr, (self.owner, self.name)
        return operator.getitem, ([self.before], 0)


def require(trainer: object, *attributes: str) -> None:
    """Refuses a version of a trainer that lacks something we rely on."""
    for attribute in attributes:
        try:
            operator.attrgetter(attribute)(trainer)
        except AttributeError:
            kind = f"{type(trainer).__module__}.{type(trainer).__name__}"
            raise ValueError(f"this version of {kind} cannot be profiled: it has no `{attribute}`") from None


def patch_method(
    stack: ExitStack, owner: Any, name: str, replacement: Callable[..., Any], *arguments: Any
) -> None:
    """Until the stack closes, `owner.name(...)` calls `replacement(*arguments, original, ...)`.

    A trainer's private signatures change, so a replacement passes on whatever it gets. See `argument`.
    """
    original = getattr(owner, name)
    _install(stack, owner, name, _Patch(replacement, *arguments, original), original)


def keep_out_of_copies(stack: ExitStack, owner: Any) -> None:
    """Makes pickles and copies of the owner leave out our patches."""
    get_state = getattr(owner, "__getstate__", functools.partial(vars, owner))  # Python 3.10 has no default
    _install(stack, owner, "__getstate__", _Patch(lambda: without_patches(get_state())), get_state)


def _install(stack: ExitStack, owner: Any, name: str, patch: _Patch, original: Any) -> None:
    attributes = vars(owner)
    functools.update_wrapper(patch, original, updated=())  # a script may inspect the method
    patch.owner, patch.name, patch.before = owner, name, attributes.get(name, _ABSENT)
    attributes[name] = patch

    def restore() -> None:
        if attributes.get(name) is patch:  # if someone has wrapped us since, theirs stays
            _undo(attributes, name)

    stack.callback(restore)


def _undo(attributes: dict[str, Any], name: str) -> None:
    before = attributes[name].before
    if before is _ABSENT:
        del attributes[name]
    else:
        attributes[name] = before


def without_patches(state: Any) -> Any:
    """Returns a copy of an object's attributes as they would be without us."""
    if not isinstance(state, dict):
        return state
    state = dict(state)
    state.pop(ADAPTER_ATTRIBUTE, None)
    for name in list(state):
        while isinstance(state.get(name), _Patch):
            _undo(state, name)
    return state


def argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None
) -> Any:
    """Returns one argument of a trainer's call, whether it came by position or by name."""
    return args[position] if position < len(args) else kwargs.get(name, default)


def timed(
    timeline: Timeline, label: SpanLabel, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the function, and charges its time to the label if this is the training thread."""
    if timeline.thread != get_ident():
        return function(*args, **kwargs)
    span = timeline.enter(label)
    try:
        return function(*args, **kwargs)
    finally:
        timeline.leave(span)


class Handle:
    """What `Profiler.attach` returns. As a context manager, it calls `remove()` at the block's end."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def remove(self) -> None:
        """Leaves the trainer as it was before. During a trainer's run, it takes effect after that run."""
        self._stack.close()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
