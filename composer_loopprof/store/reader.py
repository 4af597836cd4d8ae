"""One rank's record, with its attempts joined, as arrays."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, convert, msgpack, structs

from ..text import counted, duration
from . import frames, live
from .chunks import ChunkCache, Contents
from .runs import AttemptFile
from .schema import (
    INTERNED,
    MEMORY,
    Chunk,
    CycleNote,
    Event,
    Header,
    LabelInfo,
    MemoryReading,
    SlowStep,
    Source,
    Stack,
)
from .upgrade import upgraded_chunk


@dataclass(frozen=True)
class AttemptSpan:
    """When an attempt began, and when it gave its last sign of life."""

    header: Header
    start: float
    end: float
    has_finished: bool  # false if its last call failed, or never ended
    # The event that tells what ended the job, with the description under "error".
    error: Event | None = None


class Record(Struct, dict=True):
    """Times count from the first attempt's start; labels, streams and rows are numbered across attempts."""

    header: Header
    loaders: dict[str, dict[str, Any]] = {}  # by stream, in the order of the streams' ids
    tables: dict[str, np.ndarray] = {}  # the schema's TABLES, but for the calls
    calls: dict[int, np.ndarray] = {}  # by label, each of LABEL_CALL and in the order of the rows
    # What the INTERNED columns refer to.
    labels: list[LabelInfo] = []
    quantity_names: list[str] = []
    packed_stacks: list[bytes] = []
    sources: dict[tuple[str, int], str] = {}  # by file and line
    # The first and last line of each loop over data around those lines.
    loops: dict[tuple[str, int], list[tuple[int, int]]] = {}
    # The first row of each attempt.
    attempt_starts: list[int] = []
    attempts: list[AttemptSpan] = []
    slow_steps: list[SlowStep] = []
    events: list[Event] = []
    warnings: list[str] = []
    # The stream and label of each handler that a host declared, whether or not it ran.
    expected: list[tuple[int, int]] = []

    @property
    def rows(self) -> np.ndarray:
        return self.tables["rows"]

    @property
    def counters(self) -> np.ndarray:
        """The readings of the system's COUNTERS."""
        return self.tables["samples"]

    @cached_property
    def stacks(self) -> list[Stack]:
        return list(map(msgpack.Decoder(Stack).decode, self.packed_stacks))

    def newest_events(self, kind: str) -> list[Event]:
        """Gives the newest attempt's events of a kind."""
        return [
            event for event in self.events if event.kind == kind and event.time >= self.attempts[-1].start
        ]

    def memory(self, on_gpu: bool) -> MemoryReading | None:
        """Gives the newest attempt's last reading of its GPU's memory, or of the host's."""
        readings = (convert(event.details, MemoryReading) for event in reversed(self.newest_events(MEMORY)))
        return next((reading for reading in readings if (reading.device != "cpu") == on_gpu), None)


def read_record(
    attempts: list[AttemptFile], on_damage: Callable[[str], None], cache: ChunkCache | None = None
) -> Record:
    joined = _Joined(attempts[-1].header)
    for attempt in attempts:
        # Before the record, which is written first.
        beat = live.read(live.heartbeat_path(attempt.path), live.Heartbeat)
        delay = attempt.header.started - attempts[0].header.started
        reading = cache.reading(attempt.path) if cache else nullcontext(Contents())
        with reading as contents, frames.until_damage(attempt.path, on_damage):
            contents.read_on(attempt.path)
        rest = upgraded_chunk(contents.rest, attempt.header)
        joined.add(contents, rest, attempt.header, delay)
        for line in _gaps(rest.events, beat[0].calls_ended if beat else 0):
            on_damage(f"{attempt.path} {line}")
        is_open = _last_of_calls(rest.events) == "began" and (not beat or beat[0].state == "running")
        if attempt is attempts[-1] and is_open and not attempt.is_alive():
            joined.record.warnings.append(
                "the record breaks off: the job was killed, or could no longer write to it."
            )
    return joined.finish()


class _Joined:
    """A record in the making. Each attempt's file numbers its rows and names from 0."""

    def __init__(self, latest: Header) -> None:
        self.record = Record(latest)
        # Each attempt's part of each table, and of each label's calls.
        self._tables: dict[str, list[np.ndarray]] = defaultdict(list)
        self._calls: dict[int, list[np.ndarray]] = defaultdict(list)
        self._interned: dict[str, dict[Any, int]] = {column: {} for column in INTERNED}
        self._sources: dict[tuple[str, int], Source] = {}

    def add(self, contents: Contents, rest: Chunk, header: Header, delay: float) -> None:
        """Appends an attempt that started `delay` seconds after the first. `rest` is all but its tables."""
        record, tables, calls = self.record, contents.tables(), contents.calls()
        first_row = sum(map(len, self._tables["rows"]))
        ids = {
            column: [known.setdefault(one, len(known)) for one in getattr(rest, INTERNED[column])]
            for column, known in self._interned.items()
        }
        record.loaders |= {stream.name: stream.loader for stream in rest.streams}
        ids["stream"] = [list(record.loaders).index(stream.name) for stream in rest.streams]
        ids["marker"] = ids["label"]

        shifts = {"row": first_row, "start": delay, "time": delay}
        for name, table in tables.items():
            self._tables[name].append(_renumbered(table, ids, shifts))
        for own, label in enumerate(ids["label"]):
            if own in calls:
                self._calls[label].append(_renumbered(calls[own], ids, shifts))
        for step in rest.slow_steps:
            spans = [(ids["label"][label], start, length) for label, start, length in step.spans]
            record.slow_steps.append(SlowStep(first_row + step.row, spans))
        record.expected += [(ids["stream"][s], ids["label"][label]) for s, label in rest.expected]
        for source in rest.sources:
            place = source.file, source.line
            # After an edit between two attempts, a line's samples may be those of two different texts.
            is_same = self._sources.get(place, source).text == source.text
            self._sources[place] = source if is_same else Source(*place, "")
        record.events += [structs.replace(event, time=event.time + delay) for event in rest.events]
        record.warnings += rest.warnings
        record.header = structs.replace(header, machine=header.machine | rest.machine)
        record.attempt_starts.append(first_row)
        end = delay + _last_sign_of_life(tables, rest.events)
        has_finished = _last_of_calls(rest.events) == "finished"
        record.attempts.append(AttemptSpan(header, delay, end, has_finished, _fatal_error(rest.events)))

    def finish(self) -> Record:
        return structs.replace(
            self.record,
            tables={name: _join(parts) for name, parts in self._tables.items()},
            calls={label: _join(parts, sort_by="row") for label, parts in self._calls.items()},
            **{INTERNED[column]: list(known) for column, known in self._interned.items()},
            sources={place: source.text for place, source in self._sources.items() if source.text},
            loops={place: source.loops or [] for place, source in self._sources.items()},
            warnings=list(dict.fromkeys(self.record.warnings)),
            expected=list(dict.fromkeys(self.record.expected)),
        )


def _gaps(events: list[Event], calls_ended: int) -> Iterator[str]:
    """Says what is missing from one attempt's record."""
    for gap in (event for event in events if event.kind == "gap"):
        yield (
            f"has a gap of {counted(gap.details['steps'], 'step')} ({duration(gap.seconds)}), "
            f"{duration(gap.time)} after its start: the storage did not keep up"
        )
    if sum(event.kind in ("finished", "failed") for event in events) < calls_ended:
        yield "is cut short: the job went on, and its last steps are missing"


def _last_of_calls(events: list[Event]) -> str:
    """Gives the state of an attempt's last call: began, finished or failed."""
    kinds = (event.kind for event in reversed(events) if event.kind in ("began", "finished", "failed"))
    return next(kinds, "began")


def _fatal_error(events: list[Event]) -> Event | None:
    """Finds the error of the last call or, where that has none or does not know its type, of the process."""
    found = None
    for event in events:
        error = event.details.get("error")
        if event.kind in ("began", "finished", "failed"):
            found = event if error is not None else None
        elif event.kind == "exit" and error and not (found and found.details["error"].get("type")):
            known = found.details["error"] if found else {}
            found = structs.replace(found or event, details={"error": known | error})
    return found


def _last_sign_of_life(tables: dict[str, np.ndarray], events: list[Event]) -> float:
    times = [0.0, *(event.time + event.seconds for event in events)]
    if len(rows := tables["rows"]):
        times.append(rows["start"][-1] + rows["phases"][-1].sum())
    if len(counters := tables["samples"]):
        times.append(counters["time"][-1])
    return float(max(times))


def _renumbered(table: np.ndarray, ids: dict[str, list[int]], shifts: dict[str, Any]) -> np.ndarray:
    """Gives an attempt's table with the joined record's ids, rows and times. The first needs no copy."""
    columns = table.dtype.names or ()
    looked_up = [name for name in columns if name in ids and ids[name] != list(range(len(ids[name])))]
    shifted = [name for name in columns if shifts.get(name)]
    if looked_up or shifted:
        table = table.copy()
    for name in looked_up:
        table[name] = np.take(ids[name], table[name])
    for name in shifted:
        table[name] += shifts[name]
    return table


def _join(parts: list[np.ndarray], sort_by: str | None = None) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    table = np.concatenate(parts)
    return table.take(table[sort_by].argsort(kind="stable")) if sort_by else table


def read_notes(attempts: list[AttemptFile], on_damage: Callable[[str], None]) -> list[CycleNote]:
    notes: list[CycleNote] = []
    for path in filter(Path.exists, (attempt.path.with_suffix(".cycles") for attempt in attempts)):
        with frames.until_damage(path, on_damage):
            notes.extend(frames.read(path, CycleNote))
    return notes
