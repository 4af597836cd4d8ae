"""Rows on their way to the run record. The training thread appends; a background thread writes."""

import threading
from collections import deque
from typing import Any, TypeVar

import numpy as np

from ..faults import Faults
from ..store.attempt import Attempt
from ..store.schema import COUNTERS, DEVICE, SAMPLE, AccountInfo, Chunk, StreamInfo, pack
from ..words import storable
from . import clock
from .accounts import Accounts
from .packing import PackedRow, pack_row, tables
from .slowest import SlowestSteps
from .system import Counters
from .timeline import Row

FLUSH_EVERY_S = 1.0
MAX_UNWRITTEN_ROWS = 200_000
_COUNTER_IDS = {counter: index for index, counter in enumerate(COUNTERS)}

T = TypeVar("T")


class Journal:
    def __init__(self, attempt: Attempt, accounts: Accounts, faults: Faults) -> None:
        self._attempt, self._accounts, self._faults = attempt, accounts, faults
        self.origin = clock.now()
        self.row_count = 0
        self.streams: list[StreamInfo] = []
        self.device_rows: deque[tuple[int, list[float]]] = deque()
        self._rows: deque[PackedRow] = deque()
        self._samples: deque[tuple[float, int, float]] = deque()
        self._expected: set[tuple[int, int]] = set()
        self._newly_expected: deque[tuple[int, int]] = deque()
        self._slowest = SlowestSteps()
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
        position = self.row_count
        self._slowest.offer(row, position)  # first, so that the writer never finds the row without it
        self._rows.append(pack_row(row))
        self.row_count = position + 1
        return position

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
        row_table, call_table = tables(rows, self.origin)
        slow_steps = list(self._slowest.trees(range(self._written_rows, self._written_rows + len(rows))))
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


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
