"""A rank's record, cut into streams: the form that all analyses start from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..store.reader import Record
from ..store.schema import BETWEEN_STEPS, FIRST_IN_PASS, TRACED, AccountInfo


@dataclass(frozen=True)
class Calls:
    """One account's calls in one stream. An entry stands for `count` calls that took `seconds` together."""

    account: AccountInfo
    row: np.ndarray  # among the stream's rows
    count: np.ndarray
    seconds: np.ndarray


class Stream:
    """Arrays have one entry for each of the stream's rows: its steps, and its stretches between steps."""

    def __init__(self, record: Record, index: int, row_of_call: np.ndarray) -> None:
        self.record = record
        self.name = list(record.loaders)[index]
        self.loader: dict[str, Any] = record.loaders[self.name]
        self._is_mine = record.rows["stream"] == index
        self.positions = np.flatnonzero(self._is_mine)
        self.rows = record.rows if self._is_mine.all() else record.rows[self._is_mine]
        self.phases = self.rows["phases"]
        self.seconds = self.phases.sum(axis=1, dtype=np.float64)
        self.numbers = self.rows["step"]
        flags = self.rows["flags"]
        self.is_step = flags & BETWEEN_STEPS == 0
        self.is_traced = flags & TRACED != 0
        self.is_first = flags & FIRST_IN_PASS != 0
        self._row_of_call = row_of_call

    @property
    def wall_s(self) -> float:
        return float(self.seconds.sum())

    def calls(self, *kinds: str) -> Iterator[Calls]:
        """One account at a time, so that a long run's are never all in memory twice."""
        calls = self.record.calls
        accounts = np.ascontiguousarray(calls["account"])
        own_row = (np.cumsum(self._is_mine) - 1).astype(np.int32)
        for index, account in enumerate(self.record.accounts):
            if account.kind in kinds:
                entries = np.flatnonzero(accounts == index)
                entries = entries[self._is_mine[self._row_of_call[entries]]]
                if len(entries):
                    seconds = calls["seconds"][entries].astype(np.float64)
                    yield Calls(
                        account, own_row[self._row_of_call[entries]], calls["count"][entries], seconds
                    )

    def per_row(self, calls: Calls) -> np.ndarray:
        return np.bincount(calls.row, calls.seconds, len(self.rows))

    @cached_property
    def device(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have device times, and those times by phase."""
        table = self.record.device
        table = table[table["row"] < len(self._is_mine)]
        table = table[self._is_mine[table["row"]]]
        return np.searchsorted(self.positions, table["row"]), table["phases"]


def streams_of(record: Record) -> list[Stream]:
    row_of_call = np.repeat(np.arange(len(record.rows), dtype=np.int32), record.rows["calls"])
    streams = (Stream(record, index, row_of_call) for index in range(len(record.loaders)))
    return [stream for stream in streams if len(stream.rows)]
