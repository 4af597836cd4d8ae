"""A row becomes bytes as soon as it ends: its spans are read and freed while they are in the cache."""

import struct
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..phases import PHASES
from ..store.schema import CALL, ROW
from .timeline import Row

# A label with more calls in one step keeps its extremes and this many groups of the rest.
CALL_GROUPS = 8
_SMALL_ROW = 64

_NUMBERS = ("epoch", "step", "stream", "flags", "spans", "calls")
_HEAD = struct.Struct(f"{len(_NUMBERS) + 1 + len(PHASES)}q")
_HEAD_TYPE = np.dtype([*((name, "q") for name in (*_NUMBERS, "start")), ("phases", "q", len(PHASES))])
_pack_call = struct.Struct("3q").pack

PackedRow = tuple[bytes, bytes]  # its head and its calls


def pack_row(row: Row) -> PackedRow:
    spans = row.spans
    if len(spans) > _SMALL_ROW:
        calls = [_pack_call(*group) for group in _grouped_calls(row)]
    else:
        calls = [_pack_call(span.label.id, 1, span.own) for span in spans if span.label.has_row]
    head = _HEAD.pack(
        row.epoch, row.step, row.stream, row.flags, len(spans), len(calls), row.start, *row.phases
    )
    return head, b"".join(calls)


def tables(rows: list[PackedRow], origin: int) -> tuple[np.ndarray, np.ndarray]:
    """The record's tables of rows and of calls, in seconds from `origin`."""
    heads = np.frombuffer(b"".join([head for head, _ in rows]), _HEAD_TYPE)
    table = np.empty(len(heads), ROW)
    for name in _NUMBERS:
        table[name] = heads[name]
    table["start"], table["phases"] = (heads["start"] - origin) / 1e9, heads["phases"] / 1e9

    columns = np.frombuffer(b"".join([calls for _, calls in rows]), "q").reshape(-1, 3).T
    calls = np.empty(columns.shape[1], CALL)
    calls["label"], calls["count"], calls["seconds"] = columns[0], columns[1], columns[2] / 1e9
    return table, calls


def _grouped_calls(row: Row) -> Iterator[tuple[int, int, int]]:
    by_label = defaultdict(list)
    for span in row.spans:
        if span.label.has_row:
            by_label[span.label.id].append(span.own)
    for label, times in by_label.items():
        times.sort()
        middle, size = times[1:-1], len(times) // CALL_GROUPS + 1
        groups = [times[:1], *(middle[at : at + size] for at in range(0, len(middle), size)), times[1:][-1:]]
        yield from ((label, len(group), sum(group)) for group in groups if group)
    for label, (calls, time) in dict(row.overflow or {}).items():
        yield label, calls, time
