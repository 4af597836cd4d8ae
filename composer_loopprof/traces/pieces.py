"""Reading a trace piece by piece, to keep only what its digest needs."""

import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from . import trace_file
from .assemble import MODULES
from .flops import FORMULAS
from .trace_file import NO_ARGS, Event, Trace

PIECE_BYTES = 4 * 10**6
# torch begins each event with one of these keys.
_BETWEEN_EVENTS = re.compile(rb'\}\s*(,)\s*\{\s*"(?:ph|name)"')
_SEARCHED_BYTES = 10**5


def read_for_digest(location: str) -> Trace:
    """Reads a trace's spans, without the arguments that a digest does not look at."""
    with trace_file.opened(location) as file:
        if trace := _read_in_pieces(file):
            return trace_file.cleaned(trace)
        file.seek(0)
        return trace_file.parse(file.read())


def _read_in_pieces(file: IO[bytes]) -> Trace | None:
    """Returns None for a file that has to be read whole."""
    trace = Trace({}, [])
    shared: dict[Any, Any] = {}
    for content in _pieces(file):
        try:
            piece = trace_file.decode(content)
        except msgspec.DecodeError:  # the file is damaged, or was cut inside an event's arguments
            return None
        if MODULES in piece.header and trace.events:  # the arguments that modules need are gone
            return None
        trace.header.update(piece.header)
        trace.events.extend(
            _needed(piece.events, shared, MODULES in trace.header or b'"Call stack"' in content)
        )
    return trace


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    """Cuts the file between events, and makes each part a whole trace."""
    content = file.read(PIECE_BYTES)
    is_array = content.lstrip().startswith(b"[")
    closing, last_opening = (b"]", b"[") if is_array else (b"]}", b'{"traceEvents": [')
    opening = b""
    while more := file.read(PIECE_BYTES):
        if cut := _BETWEEN_EVENTS.search(content, max(0, len(content) - _SEARCHED_BYTES)):
            yield b"".join((opening, memoryview(content)[: cut.start(1)], closing))
            content, opening, closing = content[cut.end(1) :], b"[", b"]"
        else:
            more += file.read(len(content))  # so that a file with no such place is copied only a few times
        content += more
    yield (opening and last_opening) + content


def _needed(events: list[Event], shared: dict[Any, Any], with_all_arguments: bool) -> list[Event]:
    """Picks the spans and a device's memory events. They no longer refer to the piece that they came from."""
    needed = []
    for event in events:
        if event.ph in ("X", "B", "E"):
            is_read = with_all_arguments or event.cat != "cpu_op" or event.name in FORMULAS
        elif event.name == "[memory]" and b'"Device Type": 0' not in bytes(event.args):
            is_read = True
        else:
            continue
        event.args = event.args.copy() if is_read or event.name.startswith("gloo:") else NO_ARGS
        event.name, event.cat = (
            shared.setdefault(event.name, event.name),
            shared.setdefault(event.cat, event.cat),
        )
        needed.append(event)
    return needed
