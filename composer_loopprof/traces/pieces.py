"""Reading a trace piece by piece, to keep only what its digest needs."""

import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from . import trace_file
from .assemble import MODULES
from .collectives import GLOO
from .flops import FORMULAS
from .trace_file import NO_ARGS, Event, Trace

PIECE_BYTES = 10**5  # so that it is still in the cache each time that it is gone through
# torch begins each event with one of these keys.
_BETWEEN_EVENTS = re.compile(rb'\}\s*(,)\s*\{\s*"(?:ph|name)"')
_SEARCHED_BYTES = 3000
_ON_HOST = re.compile(b'"Device Type": 0')


def read_for_digest(location: str) -> Trace:
    """Reads a trace's spans, without the arguments that a digest does not look at."""
    with trace_file.opened(location) as file:
        if trace := _read_in_pieces(file):
            return trace
        file.seek(0)
        return trace_file.parse(file.read())


def _read_in_pieces(file: IO[bytes]) -> Trace | None:
    """Returns None for a file that has to be read whole."""
    trace = Trace({}, [])
    suspects: list[Event] = []  # picked while each piece is in the cache
    shared: dict[Any, Any] = {}
    for content in _pieces(file):
        try:
            piece = trace_file.decode(content)
        except msgspec.DecodeError:  # the file is damaged, or was cut inside an event's arguments
            return None
        if MODULES in piece.header and trace.events:  # the arguments that modules need are gone
            return None
        trace.header.update(piece.header)
        events = _needed(piece.events, shared, MODULES in trace.header or _has_call_stacks(content))
        trace.events += events
        suspects += trace_file.suspects_in(events)
    return trace_file.cleaned(trace, suspects)


def _has_call_stacks(content: bytes) -> bool:
    """Only old releases of torch put stacks into arguments alone. A key of newer ones spares the search."""
    return b'"Ev Idx"' not in content and b'"Call stack"' in content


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


def _needed(events: list[Event], shared: dict[Any, Any], with_all_arguments: bool) -> list[Event]:
    """Picks the spans and a device's memory events. They no longer refer to the piece that they came from."""
    needed, share = [], shared.setdefault
    for event in events:
        if event.ph in ("X", "B", "E"):
            name = event.name = share(event.name, event.name)
            category = event.cat = share(event.cat, event.cat)
            event.pid, event.tid = share(event.pid, event.pid), share(event.tid, event.tid)
            is_read = category != "cpu_op" or name in FORMULAS or GLOO in name or with_all_arguments
            event.args = event.args.copy() if is_read else NO_ARGS
            needed.append(event)
        elif event.name == "[memory]" and not _ON_HOST.search(event.args):
            event.name, event.cat, event.args = "[memory]", share(event.cat, event.cat), event.args.copy()
            needed.append(event)
    return needed
