"""Reading and writing Chrome trace files, including the invalid JSON that torch sometimes writes."""

import gzip
import re
import zlib
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Raw, Struct, field

from .names import is_url, staged
from .remote import read_url

DEVICE_WORK = frozenset({"kernel", "gpu_memcpy", "gpu_memset"})
LAUNCHES = frozenset({"runtime", "cuda_runtime", "cuda_driver"})
_NO_ARGS = Raw(b"{}")


class Event(Struct, omit_defaults=True, gc=False):
    """Times are microseconds. `args` stay unparsed: they are most of a trace, and few are needed."""

    ph: str
    name: str = ""
    cat: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    id: int | str | None = None
    bp: str | None = None
    s: str | None = None
    args: Raw = _NO_ARGS

    @property
    def start(self) -> float:
        return self.ts or 0.0

    @property
    def end(self) -> float:
        # Rounded to the trace's nanoseconds, so that ends that are equal compare equal.
        return round((self.ts or 0.0) + (self.dur or 0.0), 3)

    def place(self, start: float, end: float) -> None:
        self.ts, self.dur = start, round(end - start, 3)

    def ids(self) -> "Ids":
        return _decode_ids(self.args)

    def arguments(self) -> dict[str, Any]:
        return msgspec.json.decode(self.args)


class Ids(Struct, gc=False):
    correlation: int | None = None
    external: int | None = field(default=None, name="External id")


class Trace(Struct):
    header: dict[str, Any]
    events: list[Event]

    @property
    def base_ns(self) -> int:
        return int(self.header.get("baseTimeNanoseconds", 0))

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


def read(location: str) -> Trace:
    """From a path or a URL. Raises ValueError, with the file's name, if it cannot."""
    try:
        return parse(read_url(location) if is_url(location) else Path(location).read_bytes())
    except (ValueError, OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise ValueError(f"{location} cannot be read as a torch.profiler trace: {error}") from None


def parse(content: bytes) -> Trace:
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    if not content.isascii():
        content = content.decode(errors="replace").encode()
    try:
        return _parse_valid(content)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        content = _ONE_EVENT.sub(_mend_event, content)
        return _parse_valid(_TRACE_NAME.sub(b'"traceName": ""', content))


def _parse_valid(content: bytes) -> Trace:
    parts = msgspec.json.decode(content, type=dict[str, Raw])
    if "traceEvents" not in parts:
        raise ValueError("it has no traceEvents")
    events = msgspec.json.decode(parts.pop("traceEvents"), type=list[Event])
    return Trace({key: msgspec.json.decode(value) for key, value in parts.items()}, events)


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
    """The inside of a JSON array, in batches, so that no second copy of the trace is held."""
    remaining, separator = iter(events), b""
    while batch := list(islice(remaining, 2000)):
        file.write(separator + msgspec.json.encode(batch)[1:-1])
        separator = b",\n"


def write(path: Path, header: dict[str, Any], events: Iterable[Event]) -> None:
    with (
        staged(path) as temporary,
        gzip.open(temporary, "wb", compresslevel=3) if path.suffix == ".gz" else temporary.open("wb") as file,
    ):
        write_to(file, header, events)


def write_to(file: IO[bytes] | gzip.GzipFile, header: dict[str, Any], events: Iterable[Event]) -> None:
    # torch-tb-profiler needs traceEvents to be the last list in the file.
    file.write(msgspec.json.encode({**header, "traceEvents": []})[:-2] + b"\n")
    write_events(file, events)
    file.write(b"\n]}\n")
