"""Reading a long record in parts, on several cores.

Threads would not do: a frame is so small that they would spend their time handing the GIL to each other.
"""

import io
import os
import pickle
import sys
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..subprocesses import start_python
from . import frames
from .chunks import Contents
from .spool import Spool, SpoolFile

# A process takes as long to start as reading a third of this does.
LEAST_PART_BYTES = 30 * 10**6
_MOST_PARTS = 4


def read_in_parts(contents: Contents, path: Path) -> None:
    """Does what `contents.read_on` does. It reads the first part, and any that another process could not."""
    with ExitStack() as stack:
        parts = []
        with suppress(OSError):  # there may be no room for a file or a process
            for start, end in pairwise([*_later_starts(path, contents.end), sys.maxsize]):
                parts.append(_Part(stack, path, start, end))
        for part in parts:
            contents.read_on(path, until=part.start)
            if contents.end == part.start and (later := part.result()):
                contents.extend(later)
        contents.read_on(path)


def _later_starts(path: Path, first: int) -> list[int]:
    size = path.stat().st_size - first
    count = min(size // LEAST_PART_BYTES, _cores(), _MOST_PARTS)
    starts = (frames.likely_start(path, first + size * part // count) for part in range(1, count))
    return [start for start in starts if start is not None]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Part:
    """Another process at work. Its columns go into a file of ours, which it gets as its standard input."""

    def __init__(self, stack: ExitStack, path: Path, start: int, end: int) -> None:
        self.start, self._file = start, SpoolFile()
        program = f"from {__name__} import serve; serve({str(path.absolute())!a}, {start}, {end})"
        self._process = stack.enter_context(start_python(program, stdin=self._file.stream))
        stack.callback(self._process.kill)

    def result(self) -> Contents | None:
        """Waits for the part. Gives None if the process failed, as it does where the record is damaged."""
        answer, _ = self._process.communicate()
        return None if self._process.returncode else _Unpickler(answer, self._file).load()


def serve(path: str, start: int, end: int) -> None:
    """Reads one part in the other process."""
    contents = Contents(Spool(SpoolFile(io.FileIO(sys.stdin.fileno(), "r+"))), start)
    contents.read_on(Path(path), until=end)
    _Pickler(sys.stdout.buffer).dump(contents)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "the spool's file" if isinstance(value, SpoolFile) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, file: SpoolFile) -> None:
        super().__init__(io.BytesIO(pickled))
        self._file = file

    def persistent_load(self, name: Any) -> SpoolFile:
        return self._file
