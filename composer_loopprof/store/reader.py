"""One rank's record, with its attempts joined, as tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import msgpack, structs

from ..text import counted, duration
from . import frames, live
from .chunks import ChunkCache, Contents, Tables
from .columns import Table
from .notes import CycleNote
from .parts import read_in_parts
from .runs import AttemptFile
from .schema import INTERNED, Event, Header, LabelInfo, SlowStep, Stack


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
    tables: dict[str, Table]  # the schema's TABLES, but for the calls
    calls: dict[int, Table]  # by label, each a table of LABEL_CALL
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

    @property
    def rows(self) -> Table:
        return self.tables["rows"]

    @cached_property
    def samples(self) -> np.ndarray:
        return self.tables["samples"].as_array()

    @cached_property
    def stacks(self) -> list[Stack]:
        return list(map(msgpack.Decoder(Stack).decode, self.packed_stacks))


def read_record(
    attempts: list[AttemptFile], on_damage: Callable[[str], None], cache: ChunkCache | None = None
) -> Record:
    joined = _Joined()
    for attempt in attempts:
        # Before the record, which is written first.
        beat = live.read(live.heartbeat_path(attempt.path), live.Heartbeat)
        delay = attempt.header.started - attempts[0].header.started
        reading = cache.reading(attempt.path) if cache else nullcontext(Contents())
        with reading as contents, _until_damage(attempt.path, on_damage):
            read_in_parts(contents, attempt.path)
        joined.add(contents, attempt.header, delay)
        events = contents.rest.events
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
        self._tables = Tables()
        self._interned: dict[str, dict[Any, int]] = {column: {} for column in INTERNED}
        self._sources: dict[tuple[str, int], str] = {}
        self._loaders: dict[str, dict[str, Any]] = {}
        self._attempt_starts: list[int] = []
        self._attempts: list[AttemptSpan] = []
        self._slow_steps: list[SlowStep] = []
        self._events: list[Event] = []
        self._expected: list[tuple[int, int]] = []
        self._machine: dict[str, Any] = {}  # what the latest attempt learned after its header

    def add(self, contents: Contents, header: Header, delay: float) -> None:
        """Appends an attempt that started `delay` seconds after the first."""
        rest, first_row = contents.rest, len(self._tables.by_name["rows"])
        ids = {
            column: [known.setdefault(one, len(known)) for one in getattr(rest, INTERNED[column])]
            for column, known in self._interned.items()
        }
        self._loaders |= {stream.name: stream.loader for stream in rest.streams}
        ids["stream"] = [list(self._loaders).index(stream.name) for stream in rest.streams]
        ids["marker"] = ids["label"]

        shifts = {"row": first_row, "start": delay, "time": delay}
        for name, table in contents.tables.by_name.items():
            _append_renumbered(self._tables.by_name[name], table, ids, shifts)
        for own, label in enumerate(ids["label"]):
            if own in contents.tables.calls:
                _append_renumbered(self._tables.calls[label], contents.tables.calls[own], ids, shifts)
        for step in rest.slow_steps:
            spans = [(ids["label"][label], start, length) for label, start, length in step.spans]
            self._slow_steps.append(SlowStep(first_row + step.row, spans))
        self._expected += [(ids["stream"][s], ids["label"][label]) for s, label in rest.expected]
        self._sources |= {(source.file, source.line): source.text for source in rest.sources}
        self._events += [structs.replace(event, time=event.time + delay) for event in rest.events]
        self.warnings += rest.warnings
        self._machine = rest.machine
        self._attempt_starts.append(first_row)
        end = delay + _last_sign_of_life(contents.tables.by_name, rest.events)
        self._attempts.append(AttemptSpan(header, delay, end, _last_of_calls(rest.events) == "finished"))

    def record(self, header: Header) -> Record:
        interned: dict[str, Any] = {INTERNED[column]: list(known) for column, known in self._interned.items()}
        return Record(
            structs.replace(header, machine=header.machine | self._machine),
            self._loaders,
            self._tables.by_name,
            dict(self._tables.calls),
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


def _last_sign_of_life(tables: dict[str, Table], events: list[Event]) -> float:
    times = [0.0, *(event.time + event.seconds for event in events)]
    if len(rows := tables["rows"]):
        times.append(rows.columns["start"][-1] + rows.matrix("phases")[-1].sum())
    if len(samples := tables["samples"]):
        times.append(samples.columns["time"][-1])
    return float(max(times))


def _append_renumbered(joined: Table, own: Table, ids: dict[str, list[int]], shifts: dict[str, Any]) -> None:
    for name, column in own.columns.items():
        if name in ids and ids[name] != list(range(len(ids[name]))):
            joined.columns[name].extend(column, np.array(ids[name]).take)
        elif shifts.get(name):
            joined.columns[name].extend(column, partial(np.add, shifts[name]))
        else:
            joined.columns[name].extend(column)


def read_notes(attempts: list[AttemptFile], on_damage: Callable[[str], None]) -> list[CycleNote]:
    notes: list[CycleNote] = []
    for path in filter(Path.exists, (attempt.path.with_suffix(".cycles") for attempt in attempts)):
        with _until_damage(path, on_damage):
            notes.extend(frames.read(path, CycleNote))
    return notes


@contextmanager
def _until_damage(path: Path, on_damage: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except frames.DamagedFile as error:
        on_damage(str(error))
    except OSError as error:
        on_damage(f"{path} cannot be read: {error.strerror}")
