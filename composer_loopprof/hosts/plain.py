"""A loop of the user's own."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ..record.recorder import Recorder

T = TypeVar("T")


class PlainLoop:
    def __init__(self, recorder: Recorder, profiler: Any) -> None:
        self._recorder, self._profiler = recorder, profiler

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *exception: Any) -> None:
        raise NotImplementedError

    def iterate(self, loader: Iterable[T], stream: str) -> Iterator[T]:
        raise NotImplementedError
