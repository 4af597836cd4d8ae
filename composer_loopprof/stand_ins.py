"""Code of ours around the job's, which shows neither in its signatures nor in its exceptions."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ContextDecorator, suppress
from typing import Any


def stand_in_for(original: Any) -> Callable[[Any], Any]:
    """Is `functools.wraps`, and also shows the original's arguments to `inspect.getfullargspec`."""

    def decorate(function: Any) -> Any:
        functools.update_wrapper(function, original)
        with suppress(TypeError, ValueError):  # some built-ins have none
            function.__signature__ = inspect.signature(original)
        return function

    return decorate


def drop_frame(error: BaseException) -> None:
    """Takes the frame that has caught an exception out of its traceback, before a bare `raise`."""
    # Not by assignment, which an exception that is a frozen dataclass refuses.
    BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)


class Bracket(ContextDecorator):
    """A `with` block that tells `end` of its exception, or of None.

    `contextlib.contextmanager` assigns to the exception, which fails if that is a frozen dataclass.
    """

    def __init__(
        self, end: Callable[[BaseException | None], None], begin: Callable[[], None] = lambda: None
    ) -> None:
        self._begin, self._end = begin, end

    def __enter__(self) -> None:
        self._begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)
