"""Reading a trace piece by piece, so that its text is never in memory at once."""

import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from . import trace_file
from .trace_file import FLOWS, Event, Trace
from .tree import Tree

PIECE_BYTES = 10**5  # so that it is still in the cache each time that it is gone through
# torch begins each event with one of these keys.
_BETWEEN_EVENTS = re.compile(rb'\}\s*(,)\s*\{\s*"(?:ph|name)"')
_SEARCHED_BYTES = 3000


def read_tree(location: str) -> Tree:
    """Reads the trace at a path or a URL. Raises ValueError, with the file's name, if it cannot."""
    with trace_file.opened(location) as file:
        if not (trace := _read_in_pieces(file)):
            file.seek(0)
            trace = trace_file.parse(file.read())
    return Tree(trace.header, _taken_from(trace.events))


def _taken_from(events: list[Event]) -> Iterator[Event]:
    """Empties the list as it goes, so that each event is freed once the tree has made its node."""
    events.reverse()
    while events:
        yield events.pop()


def _read_in_pieces(file: IO[bytes]) -> Trace | None:
    """Returns None for a file that has to be read whole."""
    trace = Trace({}, [])
    shared: dict[Any, Any] = {}
    for content in _pieces(file):
        try:
            piece = trace_file.decode(content)
        except msgspec.DecodeError:  # the file is damaged, or was cut inside an event's arguments
            return None
        trace.header.update(piece.header)
        trace.events += _detached(piece.events, shared)
    return trace_file.cleaned(trace)


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    """Cuts the file between events, and makes each part a whole trace."""
    content = file.read(PIECE_BYTES)
    is_array = content.lstrip().startswith(b"[")
    closing, last_opening = (b"]", b"[") if is_array else (b"]}", b'{"traceEvents": [')
    opening, earlier = b"", list[bytes]()
    while more := file.read(PIECE_BYTES):
        if cut := _BETWEEN_EVENTS.search(content, max(0, len(content) - _SEARCHED_BYTES)):
            yield b"".join((opening, *earlier, memoryview(content)[: cut.start(1)], closing))
            earlier, opening, closing = [content[cut.end(1) :]], b"[", b"]"
        else:
            earlier.append(content)
        content = more
    yield b"".join((opening and last_opening, *earlier, content))


def _detached(events: list[Event], shared: dict[Any, Any]) -> list[Event]:
    """Gives the events that a tree holds, without references to their piece. Equal values are kept once."""
    kept, share = [event for event in events if event.ph not in FLOWS], shared.setdefault
    for event in kept:
        event.name, event.cat = share(event.name, event.name), share(event.cat, event.cat)
        event.pid, event.tid = share(event.pid, event.pid), share(event.tid, event.tid)
        event.args = event.args.copy()
    return kept
