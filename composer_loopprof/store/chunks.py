"""One record file's chunks joined into tables, read anew or from where the last read ended."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import defstruct, field, structs

from . import frames
from .columns import Table
from .schema import TABLES, Chunk
from .spool import Spool
from .unpacking import unpack

# Calls are kept by label, since that is how they are analysed, and so each needs its row.
LABEL_CALL = np.dtype([("row", "<i4"), ("count", "<u4"), ("seconds", "<f4")])
# Frames are unpacked together until they fill so much of the file: numpy is slow on a single one.
BATCH_BYTES = 4 * 10**6
# Once a block of this size is freed, glibc keeps a batch's memory for the next, and spares its page faults.
_REUSED_BYTES = 32 * 10**6
_MAX_KEPT_BYTES = 10**9  # in memory
_MAX_SPOOLED_BYTES = 4 * 10**9
_TAIL_BYTES = 16  # a frame ends with its checksum

# A chunk with None for what it lacks. Making a dozen empty lists would take longer than decoding it.
_SparseChunk: Any = defstruct(
    "SparseChunk",
    [(one.name, one.type, field(default=None, name=one.encode_name)) for one in structs.fields(Chunk)],
    gc=False,
)


class Tables:
    """The schema's TABLES, with the calls apart, in a table for each label."""

    def __init__(self, spool: Spool | None = None) -> None:
        self.spool = spool or Spool()
        self.by_name = {name: Table(dtype, self.spool) for name, dtype in TABLES.items() if name != "calls"}
        self.calls: dict[int, Table] = defaultdict(partial(Table, LABEL_CALL, self.spool))

    def add(self, packed: dict[str, list[bytes]]) -> None:
        """Appends the packed tables of several frames, given by name."""
        first_row = len(self.by_name["rows"])
        new = {name: unpack(packed[name], dtype) for name, dtype in TABLES.items() if packed[name]}
        if calls := new.pop("calls", None):
            self._add_calls(calls, first_row, new["rows"]["calls"] if "rows" in new else np.zeros(0, int))
        for name, columns in new.items():
            self.by_name[name].append(columns)

    def extend(self, later: "Tables") -> None:
        """Appends the tables of the frames that follow. Only the calls count their rows from 0 there."""
        shift = partial(np.add, len(self.by_name["rows"]))
        for label, table in later.calls.items():
            for name, column in table.columns.items():
                self.calls[label].columns[name].extend(column, shift if name == "row" else None)
        for title, table in later.by_name.items():
            for name, column in table.columns.items():
                self.by_name[title].columns[name].extend(column)
        self.spool.size += later.spool.size
        self.spool.in_memory += later.spool.in_memory

    def _add_calls(self, calls: dict[str, np.ndarray], first_row: int, calls_in_rows: np.ndarray) -> None:
        labels = calls.pop("label")
        if calls_in_rows.sum() != len(labels):
            raise ValueError("the record's calls do not match its steps")
        rows = np.arange(first_row, first_row + len(calls_in_rows), dtype=np.int32)
        calls["row"] = rows.repeat(calls_in_rows)
        # numpy's stable sort takes one pass for each byte.
        labels = labels.astype(np.min_scalar_type(highest := int(labels.max())))
        order = labels.argsort(kind="stable")
        ends = labels.searchsorted(np.arange(highest + 1, dtype=labels.dtype), "right", order)
        # The counts are mostly all 1, and then need no sorting.
        calls = {name: one if one.min() == one.max() else one.take(order) for name, one in calls.items()}
        for label, (start, end) in enumerate(pairwise([0, *ends])):
            if start < end:
                self.calls[label].append({name: values[start:end] for name, values in calls.items()})


class Contents:
    """A record file up to the byte `end`: its tables, and all the rest as one chunk."""

    def __init__(self, spool: Spool | None = None, start: int = 0) -> None:
        self.tables, self.rest = Tables(spool), Chunk()
        self.end = start

    def read_on(self, path: Path, until: int = sys.maxsize) -> None:
        """Adds the frames that follow and begin before a byte. Damage raises once those before it are in."""
        batch: list[Any] = []
        start, end = self.end, self.end
        try:
            for chunk, end in frames.read_from(path, _SparseChunk, start, until):
                batch.append(chunk)
                if end - start >= BATCH_BYTES:
                    full, batch, start = batch, [], end
                    np.empty(_REUSED_BYTES, np.uint8)
                    self._add(full)
        finally:
            self._add(batch)
            self.end = end

    def extend(self, later: "Contents") -> None:
        """Appends the part of the file that begins at `end`."""
        self.tables.extend(later.tables)
        self._add([later.rest])
        self.end = later.end

    def _add(self, chunks: list[Any]) -> None:
        by_field = zip(Chunk.__struct_fields__, zip(*map(structs.astuple, chunks), strict=True), strict=False)
        parts = defaultdict(list, {name: list(filter(None, values)) for name, values in by_field})
        self.tables.add(parts)
        for name, new in parts.items():
            if isinstance(joined := getattr(self.rest, name), list):
                joined.extend(chain.from_iterable(new))
            elif isinstance(joined, dict):
                joined.update(chain.from_iterable(map(dict.items, new)))

    @property
    def in_memory(self) -> int:
        return self.tables.spool.in_memory + sum(map(len, self.rest.packed_stacks))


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
        memory = sum(one.in_memory for one, _ in self._kept.values())
        spooled = sum(one.tables.spool.size for one, _ in self._kept.values())
        while memory > _MAX_KEPT_BYTES or spooled > _MAX_SPOOLED_BYTES:
            oldest, _ = self._kept.pop(next(iter(self._kept)))
            memory, spooled = memory - oldest.in_memory, spooled - oldest.tables.spool.size


def _tail(path: Path, end: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, end - _TAIL_BYTES))
            return file.read(_TAIL_BYTES)
    except OSError:  # whoever reads on will report it
        return b""
