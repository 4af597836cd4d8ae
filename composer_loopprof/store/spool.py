"""Where a long record's values lie while it is analysed."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path

import numpy as np

from .files import check_room

# So much of a spool stays in memory, so that only a long run needs a file.
MEMORY_BYTES = 32 * 10**6

# Fills an array with the values that were kept, from a position on.
Fill = Callable[[np.ndarray, int], object]


class Spool:
    """Keeps arrays: the first in memory, and the others in a temporary file. A given file takes them all."""

    def __init__(self, file: "SpoolFile | None" = None) -> None:
        self.size = self.in_memory = 0  # bytes
        self._file = file

    def keep(self, values: np.ndarray) -> Fill:
        self.size += values.nbytes
        if self._file or self.size > MEMORY_BYTES:
            with suppress(OSError):  # without room on a disk, memory has to do
                check_room(Path(tempfile.gettempdir()), values.nbytes)
                self._file = self._file or SpoolFile()
                return partial(self._file.read, self._file.append(values))
        self.in_memory += values.nbytes
        return partial(_copy, values.copy())


class SpoolFile:
    """A temporary file that has no name, so that not even a kill leaves it behind."""

    def __init__(self, stream: FileIO | None = None) -> None:
        self.stream = stream or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock, self._end = threading.Lock(), 0
        weakref.finalize(self, self.stream.close)

    def append(self, values: np.ndarray) -> int:
        with self._lock:
            offset = self.stream.seek(self._end)
            if self.stream.write(np.ascontiguousarray(values).data) != values.nbytes:
                raise OSError("the disk is full")
            self._end += values.nbytes
        return offset

    def read(self, offset: int, out: np.ndarray, start: int) -> None:
        with self._lock:
            self.stream.seek(offset + start * out.itemsize)
            self.stream.readinto(out.data)


def _copy(values: np.ndarray, out: np.ndarray, start: int) -> None:
    out[:] = values[start : start + len(out)]
