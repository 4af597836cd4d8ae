"""Several traces as one timeline. Each numbers its processes, flows and launches from the same start."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from .nesting import nest
from .repairs import repair
from .trace_file import Event, Trace, metadata, raw

_ID_ARGUMENTS = ("correlation", "External id")
_PROCESS_METADATA = ("process_name", "process_labels", "process_sort_index")


def merge(sources: Sequence[str], read: Callable[[str], Trace]) -> tuple[dict[str, Any], Iterator[Event]]:
    """Returns the merged header and events. One trace at a time is in memory, so each is read twice."""
    base_ns = min(_first_second(read(source)) for source in sources)
    return {"schemaVersion": 1, "baseTimeNanoseconds": base_ns}, _events(sources, read, base_ns)


def _owners(trace: Trace, position: int) -> dict[int | str | None, str]:
    """Names the rank of each process that has spans or counters, or else its file."""
    about = trace.header.get("loopprof") or trace.header.get("distributedInfo")
    rank = about.get("rank") if isinstance(about, dict) else None
    ranks = {event.pid: rank for event in trace.events if event.ph in ("X", "C")}
    for event in trace.events:
        if event.name == "global_rank" and event.pid in ranks:  # as JSONTraceHandler writes it
            ranks[event.pid] = event.arguments().get("value")
    return {pid: f"file {position}" if rank is None else f"rank {rank}" for pid, rank in ranks.items()}


def _first_second(trace: Trace) -> int:
    first = min((event.start for event in trace.events if event.ph != "M"), default=0)
    return (trace.base_ns + int(first) * 1000) // 10**9 * 10**9


def _events(sources: Sequence[str], read: Callable[[str], Trace], base_ns: int) -> Iterator[Event]:
    pids: dict[tuple[str, object], int] = {}
    fresh_ids = count(1)
    for position, source in enumerate(sources, start=1):
        trace = read(source)
        repair(trace)
        trace.rebase(base_ns)
        nest(trace.events)
        owners = _owners(trace, position)
        labels = {e.pid: e.arguments().get("labels") for e in trace.events if e.name == "process_labels"}
        ids: dict[tuple[str, object], int] = {}
        for event in trace.events:
            owner = owners.get(event.pid)
            if owner is None or (event.ph == "M" and event.name in _PROCESS_METADATA):
                continue
            if (owner, event.pid) not in pids:
                pid = pids[owner, event.pid] = len(pids) + 1
                yield metadata("process_name", pid, 0, name=f"{owner}: {labels.get(event.pid) or 'CPU'}")
                yield metadata("process_sort_index", pid, 0, sort_index=pid)
            event.pid = pids[owner, event.pid]
            if event.ph == "M":
                event.ts = 0.0
            _renumber(event, ids, fresh_ids)
            yield event


def _renumber(event: Event, ids: dict[tuple[str, object], int], fresh_ids: Iterator[int]) -> None:
    def renumbered(kind: str, old: object) -> int:
        return ids.get((kind, old)) or ids.setdefault((kind, old), next(fresh_ids))

    if event.id is not None:  # the flow from a launch to its kernel has their correlation id
        event.id = renumbered("correlation" if event.cat == "ac2g" else str(event.cat), event.id)
    if any(name.encode() in bytes(event.args) for name in _ID_ARGUMENTS):
        arguments = event.arguments()
        for name in _ID_ARGUMENTS:
            if arguments.get(name) and isinstance(arguments[name], int | str):
                arguments[name] = renumbered(name, arguments[name])
        event.args = raw(arguments)
