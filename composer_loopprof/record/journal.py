"""Rows on their way to the run record. The training thread appends; a background thread encodes."""

import heapq
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from ..faults import Faults
from ..store.attempt import Attempt
from ..store.schema import (
    BETWEEN_STEPS,
    CALL,
    COUNTERS,
    DEVICE,
    ROW,
    SAMPLE,
    TRACED,
    AccountInfo,
    Chunk,
    SlowStep,
    StreamInfo,
    pack,
)
from ..words import storable
from . import clock
from .accounts import Accounts
from .system import Counters
from .timeline import Row

FLUSH_EVERY_S = 1.0
MAX_UNWRITTEN_ROWS = 200_000
# An account with more calls in one step keeps its extremes and this many groups of the rest.
CALL_GROUPS = 8
SLOW_STEPS = 10
MAX_SLOW_STEP_SPANS = 500
_SMALL_ROW = 64
_COUNTER_IDS = {counter: index for index, counter in enumerate(COUNTERS)}

T = TypeVar("T")


class Journal:
    def __init__(self, attempt: Attempt, accounts: Accounts, faults: Faults) -> None:
        self._attempt, self._accounts, self._faults = attempt, accounts, faults
        self.origin = clock.now()
        self.row_count = 0
        self.streams: list[StreamInfo] = []
        self.device_rows: deque[tuple[int, list[float]]] = deque()
        self._rows: deque[Row] = deque()
        self._samples: deque[tuple[float, int, float]] = deque()
        self._expected: set[tuple[int, int]] = set()
        self._newly_expected: deque[tuple[int, int]] = deque()
        self._slowest: dict[tuple[int, int], list[float]] = defaultdict(list)
        self._written_rows = self._written_accounts = self._written_streams = 0
        self._lock = threading.RLock()

    def stream_id(self, name: str, loader: dict[str, Any]) -> int:
        """A stream gets a new id when its loader changes; readers join ids by name."""
        info = StreamInfo(storable(name), loader)
        if info not in self.streams:
            self.streams.append(info)
        return self.streams.index(info)

    def expect(self, stream: str, account: int) -> None:
        names = [info.name for info in self.streams]
        name = storable(stream)
        pair = (names.index(name) if name in names else self.stream_id(name, {}), account)
        if pair not in self._expected:
            self._expected.add(pair)
            self._newly_expected.append(pair)

    def add(self, row: Row) -> int:
        """Returns the row's position in the record, or -1 if it was dropped."""
        if len(self._rows) >= MAX_UNWRITTEN_ROWS:
            self._faults.storage(self._attempt.shown_folder, "it does not keep up")
            return -1
        self._rows.append(row)
        self.row_count += 1
        return self.row_count - 1

    def add_counters(self, counters: Counters) -> None:
        time = (clock.now() - self.origin) / 1e9
        if len(self._samples) < MAX_UNWRITTEN_ROWS:
            for name, values in counters.items():
                self._samples.extend((time, _COUNTER_IDS[name, key], value) for key, value in values.items())

    def flush(self) -> None:
        if self._lock.acquire(timeout=30):  # a file system that hangs must not hang the job
            try:
                if (chunk := self._take_chunk()) != Chunk():
                    self._attempt.append(chunk)
            finally:
                self._lock.release()

    def _take_chunk(self) -> Chunk:
        device, expected = _drain(self.device_rows), _drain(self._newly_expected)
        rows = _drain(self._rows)
        row_table, call_table = self._tables(rows)
        slow_steps = list(self._slow_steps(rows, row_table))
        # Names last, so that all that the rows refer to is among them.
        accounts, streams = (
            self._accounts.all[self._written_accounts :],
            self.streams[self._written_streams :],
        )
        self._written_rows += len(rows)
        self._written_accounts += len(accounts)
        self._written_streams += len(streams)
        return Chunk(
            accounts=[AccountInfo(a.kind, a.name, a.event, a.phase) for a in accounts],
            streams=streams,
            rows=pack(row_table),
            calls=pack(call_table),
            device=pack(np.array(device, DEVICE)),
            samples=pack(np.array(_drain(self._samples), SAMPLE)),
            slow_steps=slow_steps,
            warnings=_drain(self._faults.unsaved),
            expected=expected,
        )

    def _tables(self, rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
        flat: list[int] = []
        sizes = []
        for row in rows:
            before = len(flat)
            if len(row.spans) > _SMALL_ROW:
                flat.extend(chain.from_iterable(_grouped_calls(row)))
            else:
                for span in row.spans:
                    if span.account.has_row:
                        flat += (span.account.id, 1, span.own)
            sizes.append((len(flat) - before) // 3)
        calls = np.empty(len(flat) // 3, CALL)
        calls["account"], calls["count"], nanoseconds = _integers(flat, len(flat)).reshape(-1, 3).T
        calls["seconds"] = nanoseconds / 1e9

        table = np.empty(len(rows), ROW)
        table["stream"] = [row.stream for row in rows]
        table["flags"] = [row.flags for row in rows]
        table["spans"] = [len(row.spans) for row in rows]
        table["calls"] = sizes
        table["epoch"] = [row.epoch for row in rows]
        table["step"] = [row.step for row in rows]
        table["start"] = (_integers([row.start for row in rows], len(rows)) - self.origin) / 1e9
        phases = _integers(chain.from_iterable(row.phases for row in rows), table["phases"].size)
        table["phases"] = phases.reshape(table["phases"].shape) / 1e9
        return table, calls

    def _slow_steps(self, rows: list[Row], table: np.ndarray) -> Iterator[SlowStep]:
        """Those that are now among their stream's slowest. Traced steps compete among themselves."""
        lengths = np.where(table["flags"] & BETWEEN_STEPS, 0, table["phases"].sum(axis=1))
        for index in np.argsort(-lengths)[: 10 * SLOW_STEPS].tolist():
            row = rows[index]
            slowest = self._slowest[row.stream, row.flags & TRACED]
            # The margin keeps a run that slows down steadily from writing every step.
            if not lengths[index] or (len(slowest) == SLOW_STEPS and lengths[index] <= 1.02 * slowest[0]):
                continue
            (heapq.heappush if len(slowest) < SLOW_STEPS else heapq.heapreplace)(slowest, lengths[index])
            spans = heapq.nlargest(MAX_SLOW_STEP_SPANS, row.spans, key=lambda span: span.end - span.start)
            tree = [(s.account.id, (s.start - row.start) / 1e9, (s.end - s.start) / 1e9) for s in spans]
            yield SlowStep(self._written_rows + index, sorted(tree, key=lambda span: (span[1], -span[2])))


def _integers(values: Any, count: int) -> np.ndarray:
    return np.fromiter(values, np.int64, count)


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]


def _grouped_calls(row: Row) -> Iterator[tuple[int, int, int]]:
    by_account = defaultdict(list)
    for span in row.spans:
        if span.account.has_row:
            by_account[span.account.id].append(span.own)
    for account, times in by_account.items():
        times.sort()
        middle, size = times[1:-1], len(times) // CALL_GROUPS + 1
        groups = [times[:1], *(middle[at : at + size] for at in range(0, len(middle), size)), times[1:][-1:]]
        yield from ((account, len(group), sum(group)) for group in groups if group)
    for account, (calls, time) in dict(row.overflow or {}).items():
        yield account, calls, time
