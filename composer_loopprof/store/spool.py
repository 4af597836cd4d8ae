"""Where a long record's values lie while it is analysed."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from .files import check_room

# So much of a spool stays in memory, so that only a long run needs a file.
MEMORY_BYTES = 32 * 10**6

# Fills an array with the values that were kept, from a position on.
Fill = Callable[[np.ndarray, int], object]


class Spool:
    """Keeps arrays: the first in memory, and the others in a temporary file."""

    def __init__(self) -> None:
        self.size = self.in_memory = 0  # bytes
        self._file: _File | None = None

    def keep(self, values: np.ndarray) -> Fill:
        self.size += values.nbytes
        if self.size > MEMORY_BYTES:
            with suppress(OSError):  # without room on a disk, memory has to do
                check_room(Path(tempfile.gettempdir()), values.nbytes)
                self._file = self._file or _File()
                return partial(self._file.read, self._file.append(values))
        self.in_memory += values.nbytes
        return partial(_copy, values.copy())


class _File:
    """A temporary file that has no name, so that not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock, self._end = threading.Lock(), 0
        weakref.finalize(self, self._file.close)

    def append(self, values: np.ndarray) -> int:
        with self._lock:
            offset = self._file.seek(self._end)
            if self._file.write(np.ascontiguousarray(values).data) != values.nbytes:
                raise OSError("the disk is full")
            self._end += values.nbytes
        return offset

    def read(self, offset: int, out: np.ndarray, start: int) -> None:
        with self._lock:
            self._file.seek(offset + start * out.itemsize)
            self._file.readinto(out.data)


def _copy(values: np.ndarray, out: np.ndarray, start: int) -> None:
    out[:] = values[start : start + len(out)]
