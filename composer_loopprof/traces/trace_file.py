"""Reading and writing Chrome trace files, including the invalid JSON that torch sometimes writes."""

import gzip
import io
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Raw, Struct, field

from ..store.names import is_url, staged
from ..store.remote import read_url
from .file_kinds import HEAD_BYTES, what_it_is

DEVICE_WORK = frozenset({"kernel", "gpu_memcpy", "gpu_memset"})
LAUNCHES = frozenset({"runtime", "cuda_runtime", "cuda_driver"})
# The types of event that draw arrows in a viewer.
FLOWS = frozenset("stf")
MAX_JSON_BYTES = 2 * 10**9
# The header's key for the number of kernels that were dropped for having no time.
UNTIMED = "untimedKernels"
# As torch spelled them up to 1.12.
_OLD_CATEGORIES = {
    "Operator": "cpu_op",
    "Runtime": "cuda_runtime",
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
}
_CHECKED = DEVICE_WORK.union(_OLD_CATEGORIES)
NO_ARGS = Raw(b"{}")
_GZIP = b"\x1f\x8b"

# Bounded, so that sums stay finite.
_Microseconds = Annotated[float, Meta(ge=-1e20, le=1e20)]
_Nanoseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]

# A process and one of its threads, or a GPU and one of its streams.
Thread = tuple[int | str | None, int | str | None]


class Event(Struct, omit_defaults=True, gc=False):
    """One trace event, timed in microseconds. `args` stay unparsed: they are large, and few are needed."""

    ph: str
    name: str = ""
    cat: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: _Microseconds | None = None
    dur: _Microseconds | None = None
    id: int | str | None = None
    bp: str | None = None
    s: str | None = None
    args: Raw = NO_ARGS

    @property
    def thread(self) -> Thread:
        return self.pid, self.tid

    @property
    def start(self) -> float:
        return self.ts or 0.0

    @property
    def end(self) -> float:
        # Rounded to the trace's nanoseconds, so that ends that are equal compare equal.
        return round((self.ts or 0.0) + (self.dur or 0.0), 3)

    def move(self, start: float, end: float) -> None:
        self.ts, self.dur = start, round(end - start, 3)

    def ids(self) -> "Ids":
        try:
            return _decode_ids(self.args)
        except msgspec.ValidationError:
            return Ids()

    def arguments(self) -> dict[str, Any]:
        arguments = msgspec.json.decode(self.args)
        return arguments if isinstance(arguments, dict) else {}


E = TypeVar("E", bound=Event)


class Ids(Struct, gc=False):
    correlation: int | None = None
    external: int | None = field(default=None, name="External id")


class Trace(Struct):
    header: dict[str, Any]
    events: list[Event]

    @property
    def base_ns(self) -> int:
        return int(self.header.get("baseTimeNanoseconds") or 0)

    def rebase(self, base_ns: int) -> None:
        shift = (self.base_ns - base_ns) / 1000
        for event in self.events:
            if event.ts is not None:
                event.ts = round(event.ts + shift, 3)
        self.header["baseTimeNanoseconds"] = base_ns


_decode_ids = msgspec.json.Decoder(Ids).decode
_decode_event = msgspec.json.Decoder(Event).decode

_TRACE_NAME = re.compile(rb'"traceName": ".*"')
_ONE_EVENT = re.compile(rb"^  \{$.*?^  \}", re.DOTALL | re.MULTILINE)
_NAME = re.compile(rb'("name": )"(.*?)"(?=, "pid": |,?$)', re.MULTILINE | re.DOTALL)
_ARGS = re.compile(rb',\s*"args": \{.*\}(?=\s*\}\Z)', re.DOTALL)


def raw(arguments: dict[str, Any]) -> Raw:
    return Raw(msgspec.json.encode(arguments))


def metadata(name: str, pid: int | str | None, tid: int | str | None, /, **arguments: Any) -> Event:
    return Event("M", name, pid=pid, tid=tid, ts=0.0, args=raw(arguments))


def launch_finder(events: Iterable[E]) -> Callable[[Event], E | None]:
    """Gives a function that finds, among the events, the CUDA call that launched some work on a GPU."""
    calls = {event.ids().correlation: event for event in events if event.cat in LAUNCHES and event.ph == "X"}
    calls.pop(None, None)
    return lambda work: calls.get(work.ids().correlation)


def read(location: str) -> Trace:
    """Reads the trace at a path or a URL. Raises ValueError, with the file's name, if it cannot."""
    with opened(location) as file:
        return parse(file.read())


@contextmanager
def opened(location: str) -> Iterator[IO[bytes]]:
    """Opens a trace's JSON. Whatever goes wrong in reading it becomes a ValueError with the file's name."""
    try:
        with io.BytesIO(read_url(location)) if is_url(location) else open(location, "rb") as file:
            yield _unpacked(file, MAX_JSON_BYTES)
    except (ValueError, OSError, EOFError, RecursionError, zlib.error, msgspec.DecodeError) as error:
        raise ValueError(f"{location} cannot be read as a trace: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    if isinstance(error, EOFError) or "truncated" in str(error):
        return "it is cut short; it may still be being written, or was not copied whole"
    if "trailing characters" in str(error):
        return "more text follows its JSON, as in JSON Lines or in files that were joined"
    if isinstance(error, msgspec.ValidationError):
        return f"it is JSON, but no Chrome trace ({error})"
    return getattr(error, "strerror", None) or str(error)


def read_json(file: IO[bytes], limit: int) -> bytes:
    return _unpacked(file, limit).read()


def _unpacked(file: IO[bytes], limit: int) -> IO[bytes]:
    """Gives a file's JSON in UTF-8. It is measured first, so one past the limit takes no memory."""
    content = gunzipped(file)
    content.seek(limit)
    if content.read(1):
        raise ValueError(f"it holds more than the limit of {limit // 10**6:,} MB of JSON")
    content.seek(0)
    head = content.read(HEAD_BYTES)
    if not is_json(head):
        raise ValueError(what_it_is(head))
    content.seek(0)
    return content if json.detect_encoding(head) == "utf-8" else io.BytesIO(as_text(content.read()).encode())


def gunzipped(file: IO[bytes]) -> IO[bytes]:
    """Goes by the content, since browsers unpack a download and leave its name as it was."""
    is_gzipped = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if is_gzipped else file


def as_text(content: bytes) -> str:
    """Decodes JSON, or its beginning, as `json.loads` does: from UTF-8, UTF-16 or UTF-32."""
    return content.decode(json.detect_encoding(content), "replace")


def is_json(head: bytes) -> bool:
    """Tells whether a file begins as a JSON object or array does."""
    return as_text(head).lstrip().startswith(("{", "["))


def parse(content: bytes) -> Trace:
    """Parses a trace in the object or the array form. Every span becomes one complete event."""
    return cleaned(decode(gzip.decompress(content) if content.startswith(_GZIP) else content))


def decode(content: bytes) -> Trace:
    """Gives the events as they stand in the file."""
    if not content.isascii():
        content = content.decode(errors="replace").encode()
    try:
        return _decode_valid(content)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        content = _ONE_EVENT.sub(_mend_event, content.replace(b"\r\n", b"\n"))  # as Windows ends lines
        return _decode_valid(_TRACE_NAME.sub(b'"traceName": ""', content))


def _decode_valid(content: bytes) -> Trace:
    is_array = re.match(rb"\s*\[", content)
    parts = {"traceEvents": Raw(content)} if is_array else msgspec.json.decode(content, type=dict[str, Raw])
    if "traceEvents" not in parts:
        raise ValueError("it is JSON, but has no traceEvents")
    events = msgspec.json.decode(parts.pop("traceEvents"), type=list[Event])
    return Trace({key: msgspec.json.decode(value) for key, value in parts.items()}, events)


def cleaned(trace: Trace) -> Trace:
    """Joins begin and end events, renames old categories, and drops events that have no time."""
    header, events = trace.header, trace.events
    msgspec.convert(header.get("baseTimeNanoseconds") or 0, _Nanoseconds, strict=False)
    suspects = [e for e in events if e.cat in _CHECKED or e.ph in ("B", "E") or e.ts is None]
    _join_pairs([event for event in suspects if event.ph in ("B", "E")])
    untimed = msgspec.convert(header.get(UNTIMED, 0), int)
    has_zeros = any(event.ts == 0 for event in suspects)
    first = min((event.ts for event in events if event.ts), default=0.0) if has_zeros else 0.0
    dropped = set()
    for event in suspects:
        if event.cat in _OLD_CATEGORIES:
            event.cat = _OLD_CATEGORIES[event.cat]
        if event.cat in DEVICE_WORK and event.ph == "X" and not _is_timed(event, first):
            untimed += event.cat == "kernel"
            dropped.add(id(event))
        elif event.ph == "E" or (event.ts is None and event.ph != "M"):
            dropped.add(id(event))
    kept = [event for event in events if id(event) not in dropped] if dropped else events
    return Trace({**header, UNTIMED: untimed} if untimed else header, kept)


def _is_timed(work: Event, first: float) -> bool:
    """CUPTI writes 0 for a time that it could not take. `first` is the trace's first other time."""
    if work.ts is None or work.dur is None or work.dur < 0:
        return False
    return work.ts != 0 or (work.dur > 0 and first < 1e6)


def _join_pairs(events: list[Event]) -> None:
    """Makes each begin event a span that lasts until its end event, or else until the last of them."""
    events.sort(key=lambda event: event.start)
    open_spans: dict[object, list[Event]] = defaultdict(list)
    for event in events:
        stack = open_spans[event.pid, event.tid]
        if event.ph == "B":
            event.ph, event.dur = "X", round(events[-1].start - event.start, 3)
            stack.append(event)
        elif stack:
            begin = stack.pop()
            begin.move(begin.start, event.start)


def _mend_event(match: re.Match[bytes]) -> bytes:
    """torch writes names and arguments unescaped. Escape the name; failing that, drop the arguments."""
    if _is_event(match[0]):
        return match[0]
    named = _NAME.sub(lambda name: name[1] + msgspec.json.encode(name[2].decode()), match[0])
    return named if _is_event(named) else _ARGS.sub(b"", named)


def _is_event(text: bytes) -> bool:
    try:
        _decode_event(text)
    except msgspec.DecodeError:
        return False
    return True


def write_events(file: IO[bytes] | gzip.GzipFile, events: Iterable[Event]) -> None:
    """Writes the inside of a JSON array, in batches, so that no second copy of the trace is held."""
    remaining, separator = iter(events), b""
    while batch := list(islice(remaining, 2000)):
        file.write(separator + msgspec.json.encode(batch)[1:-1])
        separator = b",\n"


def create(path: Path, compress: bool) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path, "wb", compresslevel=3) if compress else path.open("wb")


def write(path: Path, header: dict[str, Any], events: Iterable[Event]) -> None:
    """Writes a trace that appears only once it is whole, gzipped if its name ends in .gz."""
    with staged(path) as temporary, create(temporary, compress=path.suffix == ".gz") as file:
        write_to(file, header, events)


def write_to(file: IO[bytes] | gzip.GzipFile, header: dict[str, Any], events: Iterable[Event]) -> None:
    # torch-tb-profiler needs traceEvents to be the last list in the file. HolisticTraceAnalysis finds the
    # rank only with a space after its colon.
    start = msgspec.json.format(msgspec.json.encode({**header, "traceEvents": []}), indent=0)
    file.write(start[:-2] + b"\n")
    write_events(file, events)
    file.write(b"\n]}\n")
