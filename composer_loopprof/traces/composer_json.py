"""JSONTraceHandler's files: an array of begin and end events per cycle, and all of them merged."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from ..store.files import locked
from ..store.names import Output, free_version, staged, versioned
from .assemble import Placed
from .nesting import nest, tracks, with_ancestors
from .pending import PendingTrace
from .trace_file import Event, Trace, metadata, raw, write_events

_OPEN, _CLOSE = b"[\n", b"\n]\n"
_OUR_CATEGORIES = frozenset({"callback", "marker", "counter"})
_EVENT_TYPES = {"callback": "X", "marker": "X", "event": "X", "instant": "i", "counter": "C"}
_DEVICE_TRACK_STRIDE = 100_000


def write_cycle(path: Path, job: PendingTrace, trace: Trace, placed: list[Placed]) -> None:
    with staged(path) as temporary, temporary.open("wb") as file:
        file.write(_OPEN)
        write_events(file, _events(job, trace, placed))
        file.write(_CLOSE)


def _events(job: PendingTrace, trace: Trace, placed: list[Placed]) -> Iterator[Event]:
    """Times are whole microseconds: at the size of the wall clock, a double's fractions would not nest."""
    rank, base = job.note.rank, trace.base_ns // 1000
    yield metadata("process_name", rank, job.pid, name=f"Rank {rank} training loop process")
    yield metadata("process_sort_index", rank, job.pid, sort_index=rank)
    yield metadata("thread_name", rank, job.pid, name="Training Loop")
    yield metadata("global_rank", rank, job.pid, value=rank)
    # Composer's merge script shifts each rank by this. Ours are all on the wall clock already.
    yield metadata("clock_sync_timestamp_us", rank, job.pid, value=0)
    yield from _markers(job, placed, base)
    # Operators get tracks of their own: Composer's spans, such as event/batch, do not nest with them.
    threads: dict[tuple[object, object], int] = {}
    for event in trace.events:
        if event.ph in ("X", "i") and event.cat not in _OUR_CATEGORIES:
            if (track := (event.pid, event.tid)) not in threads:
                threads[track] = job.pid + (len(threads) + 1) * _DEVICE_TRACK_STRIDE
                place = "CPU thread" if event.pid == job.pid else f"device {event.pid} stream"
                yield metadata("thread_name", rank, threads[track], name=f"{place} {event.tid}")
            start = int(event.start)
            length = event.dur and int(event.end) - start
            yield structs.replace(event, pid=rank, tid=threads[track], ts=start + base, dur=length)


def _markers(job: PendingTrace, placed: list[Placed], base: int) -> Iterator[Event]:
    events = []
    for mark, start, end in placed:
        if ph := _EVENT_TYPES.get(mark.kind):
            name, categories = mark.composer_name or mark.name, ",".join(mark.categories)
            arguments = raw(mark.values if ph == "C" else {"epoch": job.note.epoch, "batch": mark.step})
            event = Event(ph, name, categories, job.note.rank, mark.thread or job.pid, start, args=arguments)
            if ph == "X":
                event.move(start, end)
            event.s = "p" if ph == "i" else None
            events.append(event)
    nest(events)  # an end is matched with its thread's latest begin
    for event in sorted(_as_pairs(events), key=lambda event: event.start):
        yield structs.replace(event, ts=int(event.start) + base)


def _as_pairs(events: list[Event]) -> Iterator[Event]:
    yield from (event for event in events if event.ph != "X")
    for track in tracks(events).values():
        ends: list[Event] = []
        for event, ancestors in with_ancestors(track):
            while len(ends) > len(ancestors):
                yield ends.pop()
            yield structs.replace(event, ph="B", dur=None)
            ends.append(structs.replace(event, ph="E", ts=event.end, dur=None))
        yield from reversed(ends)


def add_to_merged(output: Output, cycle: Path, attempt_started: float) -> Path:
    """Appends one cycle, so the work is linear. The ranks of a node take turns under a lock."""

    def is_earlier_run(name: str) -> bool:
        path = Path(output.folder, name)
        return path.exists() and path.stat().st_mtime <= attempt_started

    first = Path(output.folder, output.name)
    first.parent.mkdir(parents=True, exist_ok=True)
    with locked(first.with_name(f".{first.name}.lock")):
        name = versioned(output.name, 1 if output.overwrite else free_version(output.name, is_earlier_run))
        path = Path(output.folder, name)
        continues = path.exists() and not is_earlier_run(name)
        with staged(path) as temporary, cycle.open("rb") as source:
            if continues:
                path.replace(temporary)
            with temporary.open("r+b" if continues else "wb") as merged:
                if continues:
                    merged.seek(-len(_CLOSE), 2)
                    merged.write(b",\n")
                    source.seek(len(_OPEN))
                shutil.copyfileobj(source, merged)
    return path
