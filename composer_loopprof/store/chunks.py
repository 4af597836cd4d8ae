"""A record's chunks with their tables unpacked, read anew or from where the last read ended."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import frames
from .schema import TABLES, Chunk, unpack

_MAX_KEPT_BYTES = 10**9
_TAIL_BYTES = 16  # a frame ends with its checksum


def read_chunks(path: Path) -> Iterator[Chunk]:
    return map(_unpacked, frames.read(path, Chunk))


class ChunkCache:
    """Keeps the records that it read last, so that only the new end of one that grows is decoded."""

    def __init__(self) -> None:
        self._starts: dict[Path, _Start] = {}  # the most recently read last

    def read(self, path: Path) -> Iterator[Chunk]:
        """Yields the whole record as one chunk. Damage raises after it, as it does for `read_chunks`."""
        start = self._starts.pop(path, None)
        if start is None or start.tail != _tail(path, start.end):  # cut short, or replaced
            start = _Start()
        try:
            for chunk, end in frames.read_from(path, Chunk, start.end):
                start.extend(_unpacked(chunk), end)
        except frames.DamagedFile:
            yield start.chunk
            raise
        start.tail = _tail(path, start.end)
        self._starts[path] = start
        kept = sum(one.size for one in self._starts.values())
        while kept > _MAX_KEPT_BYTES:
            kept -= self._starts.pop(next(iter(self._starts))).size
        yield start.chunk


class _Start:
    """A record up to the byte `end`, as one chunk."""

    def __init__(self) -> None:
        tables: dict[str, Any] = {name: bytearray() for name in TABLES}
        self.chunk = Chunk(**tables)
        self.end = self.size = 0
        self.tail = b""

    def extend(self, chunk: Chunk, end: int) -> None:
        for name in Chunk.__struct_fields__:
            new = getattr(chunk, name)
            if isinstance(new, dict):
                getattr(self.chunk, name).update(new)
            elif isinstance(new, list | bytes):
                getattr(self.chunk, name).extend(new)
        self.size += sum(len(getattr(chunk, name)) for name in TABLES) + sum(map(len, chunk.packed_stacks))
        self.end = end


def _unpacked(chunk: Chunk) -> Chunk:
    for name, dtype in TABLES.items():
        if packed := getattr(chunk, name):
            setattr(chunk, name, unpack(packed, dtype))
    return chunk


def _tail(path: Path, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, end - _TAIL_BYTES))
        return file.read(_TAIL_BYTES)
