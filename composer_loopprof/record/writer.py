"""Rows on their way to the run record. The training thread appends; a background thread writes."""

import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
from msgspec import to_builtins

from ..background import BackgroundThread
from ..faults import Faults
from ..store.attempt import Attempt
from ..store.schema import (
    BETWEEN_STEPS,
    CALL,
    COUNTERS,
    INTERNED,
    MEMORY,
    ROW,
    TABLES,
    Chunk,
    Event,
    LabelInfo,
    MemoryReading,
    Source,
    StreamInfo,
    pack,
)
from ..text import storable
from ..tracing.cycle import Counters
from . import clock
from .labels import SpanLabels
from .packing import pack_row
from .slowest import SlowestSteps
from .timeline import Row

FLUSH_EVERY_S = 1.0
MAX_UNWRITTEN_ROWS = 200_000
# An error that began this recently may well pass, so a call's last write is tried again until then.
_RETRY_FOR_S = 2.0
_COUNTER_IDS = {counter: index for index, counter in enumerate(COUNTERS)}

T = TypeVar("T")


class RecordWriter:
    def __init__(self, attempt: Attempt, labels: SpanLabels, faults: Faults) -> None:
        self._attempt, self._labels, self._faults = attempt, labels, faults
        self.origin = clock.now()
        self.row_count = 0
        self.streams: list[StreamInfo] = []
        self.memory: dict[str, MemoryReading] = {}  # each device's latest
        # Run on the writer's thread, to add what is too costly to prepare on the loop's.
        self.before_write: list[Callable[[], None]] = []
        self._rows: deque[tuple[bytes, bytes]] = deque()  # each with its calls
        self._tables: dict[str, deque[tuple[Any, ...]]] = {
            name: deque(maxlen=MAX_UNWRITTEN_ROWS) for name in TABLES if name not in ("rows", "calls")
        }
        self._interned: dict[str, dict[Any, int]] = {column: {} for column in INTERNED if column != "label"}
        self._events: deque[Event] = deque()
        self._sources: deque[Source] = deque()
        self._gap: Event | None = None
        self._machine_updates: deque[dict[str, Any]] = deque()
        self._expected: set[tuple[int, int]] = set()
        self._newly_expected: deque[tuple[int, int]] = deque()
        self._slowest = SlowestSteps()
        self._written: Counter[str] = Counter()  # how many rows, and names of each kind
        self._failing_since: float | None = None
        self._thread = BackgroundThread("record writer", faults, self._write, lambda: FLUSH_EVERY_S)

    def start(self) -> None:
        self.add_event("began")
        self._thread.start()
        self._thread.submit(self._write)

    def stop(self) -> None:
        self._thread.stop()

    def stream_id(self, name: str, loader: dict[str, Any]) -> int:
        """A stream gets a new id when its loader changes; readers join ids by name."""
        info = StreamInfo(storable(name), loader)
        if info not in self.streams:
            self.streams.append(info)
        return self.streams.index(info)

    def expect(self, stream: str, label: int) -> None:
        names = [info.name for info in self.streams]
        name = storable(stream)
        pair = (names.index(name) if name in names else self.stream_id(name, {}), label)
        if pair not in self._expected:
            self._expected.add(pair)
            self._newly_expected.append(pair)

    @property
    def next_position(self) -> int:
        """Where the next row goes in the record; -1 if it would be dropped."""
        return self.row_count if len(self._rows) < MAX_UNWRITTEN_ROWS else -1

    def add_row(self, row: Row, position: int) -> None:
        """Adds a row at the position that `next_position` has just given."""
        if position < 0:
            self._drop(row)
            return
        if self._gap:
            self.end_gap()
        self._slowest.offer(row, position)  # first, so that the writer never finds the row without it
        self._rows.append(pack_row(row, self.origin))
        self.row_count = position + 1

    def _drop(self, row: Row) -> None:
        if self._gap is None:
            self._gap = Event("gap", (row.start - self.origin) / 1e9, details={"steps": 0})
            self._faults.storage(self._attempt.shown_folder, "it does not keep up")
        self._gap.seconds += sum(row.phases) / 1e9
        if not row.flags & BETWEEN_STEPS:
            self._gap.details["steps"] += 1

    def end_gap(self) -> None:
        """Puts the rows that were dropped on record, as one event."""
        if self._gap:
            self._events.append(self._gap)
            self._gap = None

    def add_event(self, kind: str, seconds: float = 0.0, **details: Any) -> None:
        """Records something that has lasted `seconds`, and ends now."""
        self._events.append(Event(kind, (clock.now() - self.origin) / 1e9 - seconds, seconds, details))

    def add_overhead(self, since: int) -> int:
        """Records that the job has waited for us outside any row, from a time until now. Returns now."""
        now = clock.now()
        self.add_event("overhead", (now - since) / 1e9)
        return now

    def add_memory(self, reading: MemoryReading) -> None:
        self.memory[reading.device] = reading
        self.add_event(MEMORY, **to_builtins(reading))

    def update_machine(self, facts: dict[str, Any]) -> None:
        """Records facts about the machine that may not have been known when the header was written."""
        self._machine_updates.append(facts)

    def add(self, table: str, entry: tuple[Any, ...]) -> None:
        """Adds an entry to one of the schema's TABLES, from any thread."""
        self._tables[table].append(entry)

    def intern(self, column: str, value: Hashable) -> int:
        """Gives a value's number in one of the INTERNED columns. Only one thread may ask for each column."""
        return self._interned[column].setdefault(value, len(self._interned[column]))

    def add_source(self, source: Source) -> None:
        self._sources.append(source)

    def add_quantities(self, position: int, quantities: dict[str, float]) -> None:
        """Records what the step at this position worked on."""
        if position >= 0:
            for name, value in quantities.items():
                self.add("quantities", (position, self.intern("quantity", name), value))

    def add_counters(self, counters: Counters, at: int | None = None) -> None:
        now = ((clock.now() if at is None else at) - self.origin) / 1e9
        for name, values in counters.items():
            for key, value in values.items():
                self.add("samples", (now, _COUNTER_IDS[name, key], value))

    def flush(self, limit_s: float) -> bool:
        """Writes all that waits, and tells whether the storage answered in time, if only with an error."""
        return self.run(self._write_or_retry, limit_s)

    def submit(self, task: Callable[[], object]) -> None:
        """Queues a task that touches the run folder."""
        self._thread.submit(task)

    def run(self, task: Callable[[], object], limit_s: float) -> bool:
        """Runs a task that touches the run folder, and tells whether it ended in time."""
        if not (is_done := self._thread.run(task, limit_s)):
            self._faults.storage(self._attempt.shown_folder, "it does not answer")
        return is_done

    def _write_or_retry(self) -> None:
        self._write()
        while self._failing_since and time.monotonic() < self._failing_since + _RETRY_FOR_S:
            time.sleep(0.1)
            self._write()
        if self._rows or self._faults.unsaved:  # they were held back, or came with the write
            self._write()

    def _write(self) -> None:
        if not self._attempt.is_full and (chunk := self._take_chunk()) != Chunk():
            self._attempt.add(chunk)
        self._failing_since = None if self._attempt.write() else self._failing_since or time.monotonic()

    def _take_chunk(self) -> Chunk:
        for prepare in self.before_write:
            prepare()
        fields: dict[str, Any] = {
            name: pack(np.array(_drain(entries), TABLES[name]))
            for name, entries in self._tables.items()
            if entries
        }
        expected = _drain(self._newly_expected)
        events, rows = _drain(self._events), _drain(self._rows)  # in this order: no end before its rows
        first_row = self._written["row"]
        self._written["row"] += len(rows)
        slow_steps = list(self._slowest.trees(range(first_row, self._written["row"])))
        # Names last, so that all that the rows refer to is among them.
        labels, streams = self._take_new("label", self._labels.all), self._take_new("stream", self.streams)
        for column, known in self._interned.items():
            fields[INTERNED[column]] = self._take_new(column, known)
        return Chunk(
            labels=[LabelInfo(a.kind, a.name, a.event, a.phase) for a in labels],
            streams=streams,
            rows=pack(np.frombuffer(b"".join(row for row, _ in rows), ROW)),
            calls=pack(np.frombuffer(b"".join(calls for _, calls in rows), CALL)),
            slow_steps=slow_steps,
            warnings=_drain(self._faults.unsaved),
            expected=expected,
            events=events,
            machine={key: value for facts in _drain(self._machine_updates) for key, value in facts.items()},
            sources=_drain(self._sources),
            **fields,
        )

    def _take_new(self, kind: str, names: Iterable[T]) -> list[T]:
        """Gives the names that have been added since the last chunk."""
        new = list(names)[self._written[kind] :]
        self._written[kind] += len(new)
        return new


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
