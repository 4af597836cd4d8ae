"""One rank's record, with its attempts joined, as tables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import msgpack, structs

from ..text import counted, duration
from . import frames, live
from .chunks import ChunkCache, read_chunks
from .notes import CycleNote
from .runs import AttemptFile
from .schema import INTERNED, ROW, TABLES, Chunk, Event, Header, LabelInfo, SlowStep, Stack

T = TypeVar("T")


@dataclass(frozen=True)
class AttemptSpan:
    """When an attempt began, and when it gave its last sign of life."""

    header: Header
    start: float
    end: float
    has_finished: bool  # false if its last call failed, or never ended


@dataclass
class Record:
    """Times count from the first attempt's start; labels, streams and rows are numbered across attempts."""

    header: Header
    loaders: dict[str, dict[str, Any]]  # by stream, in the order of the streams' ids
    tables: dict[str, np.ndarray]  # the schema's TABLES
    # What the INTERNED columns refer to.
    labels: list[LabelInfo]
    quantity_names: list[str]
    packed_stacks: list[bytes]
    sources: dict[tuple[str, int], str]  # by file and line
    # The first row of each attempt.
    attempt_starts: list[int]
    attempts: list[AttemptSpan]
    slow_steps: list[SlowStep]
    events: list[Event]
    warnings: list[str]
    # The stream and label of each handler that a host declared, whether or not it ran.
    expected: list[tuple[int, int]]

    def __post_init__(self) -> None:
        self.rows, self.calls = self.tables["rows"], self.tables["calls"]
        self.device, self.samples = self.tables["device"], self.tables["samples"]

    @cached_property
    def stacks(self) -> list[Stack]:
        return list(map(msgpack.Decoder(Stack).decode, self.packed_stacks))

    @cached_property
    def call_rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.rows), dtype=np.int32), self.rows["calls"])

    @cached_property
    def call_labels(self) -> np.ndarray:
        """A copy that is quick to search."""
        return np.ascontiguousarray(self.calls["label"])


def read_record(
    attempts: list[AttemptFile], on_damage: Callable[[str], None], cache: ChunkCache | None = None
) -> Record:
    joined, read = _Joined(), cache.read if cache else read_chunks
    for attempt in attempts:
        # Before the record, which is written first.
        beat = live.read(live.heartbeat_path(attempt.path), live.Heartbeat)
        delay = attempt.header.started - attempts[0].header.started
        events = joined.add(_until_damage(attempt.path, read, on_damage), attempt.header, delay)
        for line in _gaps(events, beat[0].calls_ended if beat else 0):
            on_damage(f"{attempt.path} {line}")
        if attempt is attempts[-1] and _breaks_off(attempt, events):
            joined.warnings.append(
                "the record breaks off: the job was killed, or could no longer write to it."
            )
    return joined.record(attempts[-1].header)


class _Joined:
    """A record in the making. Each attempt's file numbers its rows and names from 0."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._buffers = {name: bytearray() for name in TABLES}
        self._interned: dict[str, dict[Any, int]] = {column: {} for column in INTERNED}
        self._sources: dict[tuple[str, int], str] = {}
        self._loaders: dict[str, dict[str, Any]] = {}
        self._attempt_starts: list[int] = []
        self._attempts: list[AttemptSpan] = []
        self._slow_steps: list[SlowStep] = []
        self._events: list[Event] = []
        self._expected: list[tuple[int, int]] = []
        self._machine: dict[str, Any] = {}  # what the latest attempt learned after its header

    def add(self, chunks: Iterator[Chunk], header: Header, delay: float) -> list[Event]:
        """Appends an attempt that started `delay` seconds after the first, and returns its own events."""
        offsets = {name: len(buffer) for name, buffer in self._buffers.items()}
        first_row = offsets["rows"] // ROW.itemsize
        self._attempt_starts.append(first_row)
        ids: dict[str, list[int]] = {column: [] for column in (*INTERNED, "stream")}
        ids["marker"] = ids["label"]
        events: list[Event] = []
        self._machine = {}
        for chunk in chunks:
            self._machine |= chunk.machine
            for column, known in self._interned.items():
                ids[column] += [known.setdefault(one, len(known)) for one in getattr(chunk, INTERNED[column])]
            for stream in chunk.streams:
                self._loaders[stream.name] = stream.loader
                ids["stream"].append(list(self._loaders).index(stream.name))
            for name, buffer in self._buffers.items():
                buffer += getattr(chunk, name)
            for step in chunk.slow_steps:
                spans = [(ids["label"][label], start, length) for label, start, length in step.spans]
                self._slow_steps.append(SlowStep(first_row + step.row, spans))
            self._expected += [(ids["stream"][s], ids["label"][label]) for s, label in chunk.expected]
            self._sources |= {(source.file, source.line): source.text for source in chunk.sources}
            self.warnings += chunk.warnings
            events += chunk.events
        tables = {
            name: np.frombuffer(self._buffers[name], dtype, offset=offsets[name])
            for name, dtype in TABLES.items()
        }
        end = delay + _last_sign_of_life(tables, events)
        self._attempts.append(AttemptSpan(header, delay, end, _last_of_calls(events) == "finished"))
        for table in tables.values():
            _renumber(table, ids, {"row": first_row, "start": delay, "time": delay})
        self._events += [structs.replace(event, time=event.time + delay) for event in events]
        return events

    def record(self, header: Header) -> Record:
        interned: dict[str, Any] = {INTERNED[column]: list(known) for column, known in self._interned.items()}
        return Record(
            structs.replace(header, machine=header.machine | self._machine),
            self._loaders,
            {name: np.frombuffer(self._buffers[name], dtype) for name, dtype in TABLES.items()},
            **interned,
            sources=self._sources,
            attempt_starts=self._attempt_starts,
            attempts=self._attempts,
            slow_steps=self._slow_steps,
            events=self._events,
            warnings=list(dict.fromkeys(self.warnings)),
            expected=list(dict.fromkeys(self._expected)),
        )


def _gaps(events: list[Event], calls_ended: int) -> Iterator[str]:
    """Says what is missing from one attempt's record."""
    for gap in (event for event in events if event.kind == "gap"):
        yield (
            f"has a gap of {counted(gap.details['steps'], 'step')} ({duration(gap.seconds)}), "
            f"{duration(gap.time)} after its start: the storage did not keep up"
        )
    if sum(event.kind in ("finished", "failed") for event in events) < calls_ended:
        yield "is cut short: the job went on to its end, and its last steps are missing"


def _breaks_off(attempt: AttemptFile, events: list[Event]) -> bool:
    """Tells whether the process is gone, and the record has no end of its last call."""
    return attempt.header.has_events and _last_of_calls(events) == "began" and not attempt.is_alive()


def _last_of_calls(events: list[Event]) -> str:
    """Gives the state of an attempt's last call: began, finished or failed."""
    kinds = (event.kind for event in reversed(events) if event.kind in ("began", "finished", "failed"))
    return next(kinds, "began")


def _last_sign_of_life(tables: dict[str, np.ndarray], events: list[Event]) -> float:
    times = [event.time + event.seconds for event in events]
    times += [row["start"] + row["phases"].sum() for row in tables["rows"][-1:]]
    return float(max([0.0, *times, *tables["samples"]["time"][-1:]]))


def _renumber(table: np.ndarray, ids: dict[str, list[int]], shifts: dict[str, float]) -> None:
    for column in table.dtype.names or ():
        if column in ids and ids[column] != list(range(len(ids[column]))):
            table[column] = np.array(ids[column], table.dtype[column])[table[column]]
        elif shifts.get(column):
            table[column] += shifts[column]


def read_notes(attempts: list[AttemptFile], on_damage: Callable[[str], None]) -> list[CycleNote]:
    paths = [attempt.path.with_suffix(".cycles") for attempt in attempts]
    read = partial(frames.read, content=CycleNote)
    return [note for path in paths if path.exists() for note in _until_damage(path, read, on_damage)]


def _until_damage(
    path: Path, read: Callable[[Path], Iterator[T]], on_damage: Callable[[str], None]
) -> Iterator[T]:
    try:
        yield from read(path)
    except frames.DamagedFile as error:
        on_damage(str(error))
    except OSError as error:
        on_damage(f"{path} cannot be read: {error.strerror}")
