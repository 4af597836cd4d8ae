"""Packs a row into bytes as soon as it ends, so that rows which wait for slow storage take little memory."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..phases import PHASES
from .timeline import Row

# The schema's ROW and CALL. NumPy takes several times as long to pack a single entry.
_ROW, _CALL = struct.Struct(f"<HBIIiqd{len(PHASES)}f"), struct.Struct("<HIf")
# A label with more calls in one step keeps its extremes and this many groups of the rest.
CALL_GROUPS = 8
_SMALL_ROW = 64


def pack_row(row: Row, origin: int) -> tuple[bytes, bytes]:
    """Gives the row's entry in the record and those of its calls. Its start is in seconds from `origin`."""
    calls = [_CALL.pack(label, count, time / 1e9) for label, count, time in _calls(row)]
    start, phases = (row.start - origin) / 1e9, [time / 1e9 for time in row.phases]
    entry = _ROW.pack(row.stream, row.flags, len(row.spans), len(calls), row.epoch, row.step, start, *phases)
    return entry, b"".join(calls)


def _calls(row: Row) -> Iterable[tuple[int, int, int]]:
    """Gives each label with a number of its calls, and their nanoseconds."""
    if len(row.spans) > _SMALL_ROW:
        return _grouped_calls(row)
    return [(span.label.id, 1, span.own) for span in row.spans if span.label.has_row]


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
