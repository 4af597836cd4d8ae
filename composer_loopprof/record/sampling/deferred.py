"""The link of the iterator chains that `thread.py` explains."""

from collections.abc import Callable, Iterable, Iterator
from itertools import compress, starmap
from typing import Any


def deferred(
    function: Callable[..., Any], *arguments: Any, only_if: Iterable[Any] = (True,)
) -> Iterator[Any]:
    """Gives an iterator for `if next(only_if): yield function(*arguments)`, which runs when it is read."""
    return starmap(function, compress([arguments], only_if))
