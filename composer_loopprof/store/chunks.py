"""One record file's chunks joined into arrays, read anew or from where the last read ended."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import defstruct, field, structs

from . import frames
from .schema import TABLES, Chunk
from .unpacking import unpack

# Calls are kept by label, since that is how they are analysed, and so each needs its row.
LABEL_CALL = np.dtype([("row", "<i4"), ("count", "<u4"), ("seconds", "<f4")])
# Frames are unpacked together until they fill so much of the file, because numpy is slow on a single one.
BATCH_BYTES = 300_000
# A small file can unpack to a thousand times its size, so the limit on the file is not enough.
MAX_UNPACKED_BYTES = 8 * 10**9
_MAX_KEPT_BYTES = 10**9
_TAIL_BYTES = 16  # a frame ends with its checksum

# A chunk with None for what it lacks. Making a dozen empty lists would take longer than decoding it.
_SparseChunk: Any = defstruct(
    "SparseChunk",
    [(one.name, one.type, field(default=None, name=one.encode_name)) for one in structs.fields(Chunk)],
    gc=False,
)


class Contents:
    """A record file up to the byte `end`: its tables, and all the rest as one chunk."""

    def __init__(self) -> None:
        self.rest, self.end = Chunk(), 0
        self.size = 0  # of the tables and the stacks, in bytes
        # A bytearray grows in place, where joining arrays would need the memory twice.
        self._tables = {name: bytearray() for name in TABLES if name != "calls"}
        self._calls: dict[int, bytearray] = defaultdict(bytearray)

    def tables(self) -> dict[str, np.ndarray]:
        """Gives the schema's TABLES, but for the calls."""
        return {name: _read_only(content, TABLES[name]) for name, content in self._tables.items()}

    def calls(self) -> dict[int, np.ndarray]:
        """Gives an array of LABEL_CALL for each label that has calls."""
        return {label: _read_only(content, LABEL_CALL) for label, content in self._calls.items()}

    def read_on(self, path: Path) -> None:
        """Adds the frames that follow `end`. Damage raises once those before it are in."""
        # The arrays of an earlier read may still be in use, and their memory must not move.
        self._tables = {name: content.copy() for name, content in self._tables.items()}
        self._calls.update({label: content.copy() for label, content in self._calls.items()})
        batch: list[Any] = []
        start = end = self.end
        try:
            for chunk, end in frames.read_from(path, _SparseChunk, start):
                batch.append(chunk)
                if end - start >= BATCH_BYTES:
                    full, batch, start = batch, [], end
                    self._add(full)
        finally:
            self._add(batch)
            self.end = end

    def _add(self, chunks: list[Any]) -> None:
        by_field = zip(Chunk.__struct_fields__, zip(*map(structs.astuple, chunks), strict=True), strict=False)
        parts = defaultdict(list, {name: list(filter(None, values)) for name, values in by_field})
        self.size += sum(sum(map(len, parts[name])) for name in TABLES)
        self.size += sum(map(len, chain.from_iterable(parts["packed_stacks"])))
        if self.size > MAX_UNPACKED_BYTES:
            raise ValueError(f"a rank's record unpacks to more than {MAX_UNPACKED_BYTES // 10**6:,} MB")
        new = {name: unpack(parts[name], dtype) for name, dtype in TABLES.items()}
        self._add_calls(new.pop("calls"), new["rows"]["calls"])
        for name, table in new.items():
            self._tables[name] += table.view(np.uint8).data
        for name, values in parts.items():
            if isinstance(joined := getattr(self.rest, name), list):
                joined.extend(chain.from_iterable(values))
            elif isinstance(joined, dict):
                joined.update(chain.from_iterable(map(dict.items, values)))

    def _add_calls(self, calls: np.ndarray, calls_in_rows: np.ndarray) -> None:
        if calls_in_rows.sum() != len(calls):
            raise ValueError("the record's calls do not match its steps")
        first_row = len(self._tables["rows"]) // TABLES["rows"].itemsize
        table = np.empty(len(calls), LABEL_CALL)
        table["row"] = np.arange(first_row, first_row + len(calls_in_rows)).repeat(calls_in_rows)
        table["count"], table["seconds"] = calls["count"], calls["seconds"]
        # numpy's stable sort takes one pass for each byte of the type.
        labels = calls["label"].astype(np.min_scalar_type(calls["label"].max(initial=0)))
        by_label = table.take(labels.argsort(kind="stable"))
        for label, (start, end) in enumerate(pairwise([0, *np.bincount(labels).cumsum()])):
            if start < end:
                self._calls[label] += by_label[start:end].data


def _read_only(content: bytearray, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(memoryview(content).toreadonly(), dtype)


class ChunkCache:
    """Keeps the records that it read last, so that only the new end of one that grows is decoded."""

    def __init__(self) -> None:
        # Each with the bytes before its end. The most recently read come last.
        self._kept: dict[Path, tuple[Contents, bytes]] = {}

    @contextmanager
    def reading(self, path: Path) -> Iterator[Contents]:
        """Gives what is known of a file, and keeps it again once the caller has read on."""
        contents, tail = self._kept.pop(path, (Contents(), None))
        if tail != _tail(path, contents.end):  # cut short, or replaced
            contents = Contents()
        yield contents
        self._kept[path] = contents, _tail(path, contents.end)
        while sum(one.size for one, _ in self._kept.values()) > _MAX_KEPT_BYTES:
            del self._kept[next(iter(self._kept))]


def _tail(path: Path, end: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, end - _TAIL_BYTES))
            return file.read(_TAIL_BYTES)
    except OSError:  # whoever reads on will report it
        return b""
