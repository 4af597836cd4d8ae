"""Standing in for a method on one object, reversibly. Nothing is patched for the whole process."""

import functools
import operator
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

from ..record.accounts import Account
from ..record.timeline import Timeline

_ABSENT = object()


class _Shadow(functools.partial):
    """Pickles and deep-copies as the method that it hides, so a saved object holds nothing of ours."""

    restored: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return self.restored


def require(host: object, *seams: str) -> None:
    """Refuses a version of a trainer that lacks something we rely on."""
    for seam in seams:
        try:
            operator.attrgetter(seam)(host)
        except AttributeError:
            kind = f"{type(host).__module__}.{type(host).__name__}"
            raise ValueError(f"this version of {kind} cannot be profiled: it has no `{seam}`") from None


def shadow(stack: ExitStack, owner: Any, name: str, replacement: Callable[..., Any], *arguments: Any) -> None:
    """Until the stack closes, `owner.name(...)` calls `replacement(*arguments, original, ...)`."""
    attributes, original = vars(owner), getattr(owner, name)
    before = attributes.get(name, _ABSENT)
    stand_in = attributes[name] = _Shadow(replacement, *arguments, original)
    stand_in.restored = (getattr, (owner, name)) if before is _ABSENT else (operator.getitem, ((before,), 0))

    def restore() -> None:
        if attributes.get(name) is not stand_in:  # someone has wrapped us since; theirs stays
            return
        if before is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = before

    stack.callback(restore)


def timed(
    timeline: Timeline, account: Account, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if timeline.thread != get_ident():
        return function(*args, **kwargs)
    span = timeline.enter(account)
    try:
        return function(*args, **kwargs)
    finally:
        timeline.leave(span)


class Handle:
    """Returned by `Profiler.attach`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def remove(self) -> None:
        """Leaves the host as it was before."""
        self._stack.close()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
