"""A rank's record, cut into streams: the form that all analyses start from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..phases import PHASES
from ..store.columns import Column, Matrix, Table
from ..store.reader import Record
from ..store.schema import BETWEEN_STEPS, COMPILED, COUNTERS, FIRST_IN_PASS, TRACED, LabelInfo
from ..store.spool import Spool
from .quantiles import median
from .samples import Samples, samples_of

START_UP_STEPS = 3
_PROFILER = PHASES.index("profiler")
# Rows of a stream, and a value for each.
_Entries = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Calls:
    """One label's calls in one stream. An entry stands for `count` calls that took `seconds` together."""

    label: LabelInfo
    row: np.ndarray  # among the stream's rows
    count: np.ndarray
    seconds: np.ndarray


class Stream:
    """One stream of a record. Its arrays have an entry for each row: a step, or a stretch between steps.

    `phases` and `host_seconds` are the host's times. `paced` and `seconds` are the GPU's if it was timed,
    and conclusions rest on those: the host's only show where it happened to wait.

    `rows`, `phases` and `paced` may lie in a file, so read them by column: `stream.phases[:, index]`.
    """

    def __init__(self, record: Record, index: int) -> None:
        self.record = record
        self.name = list(record.loaders)[index]
        self.loader: dict[str, Any] = record.loaders[self.name]
        self.expected = [record.labels[label] for stream, label in record.expected if stream == index]
        self._is_mine = record.rows["stream"] == index
        self.positions = np.arange(len(self._is_mine), dtype=np.int32)[self._is_mine]
        self.rows = record.rows.where(self._is_mine)
        self.phases = self.rows.matrix("phases")
        self.host_seconds = self.phases.row_sums()
        self.wall_s = float(self.host_seconds.sum())
        self.numbers, self.epochs = _narrowed(self.rows["step"]), self.rows.columns["epoch"]
        flags = self.rows["flags"]
        self.is_step = flags & BETWEEN_STEPS == 0
        self.is_traced = flags & TRACED != 0
        self.has_compiled = flags & COMPILED != 0
        self.is_first = flags & FIRST_IN_PASS != 0
        self.step_count = int(self.is_step.sum())
        self._spool = Spool()
        self._on_device: dict[int, Column] = {}

    @property
    def restarts_workers(self) -> bool:
        return bool(self.loader.get("num_workers")) and not self.loader.get("persistent_workers")

    @property
    def cores(self) -> int:
        """This rank's part of the node's cores."""
        machine = self.record.header.machine
        return max(1, (machine.get("cores") or 1) // (machine.get("local_world_size") or 1))

    @cached_property
    def trains(self) -> bool:
        return self.name == "train" or bool(self.phases[:, PHASES.index("backward")].any())

    def calls(self, kind: str) -> Iterator[Calls]:
        """Gives the calls of each label of a kind in turn, so that they are never all in memory twice."""
        for index, label in enumerate(self.record.labels):
            if label.kind == kind and (calls := self.calls_of(index)):
                yield calls

    def calls_of(self, label: int) -> Calls | None:
        if (table := self.record.calls.get(label)) is None:
            return None
        rows, chosen = table["row"], slice(None)
        if len(self.rows) < len(self.record.rows):
            chosen = self._is_mine[rows]
            rows = self._own_rows(rows[chosen])
        if not len(rows):
            return None
        return Calls(self.record.labels[label], rows, table["count"][chosen], table["seconds"][chosen])

    def seconds_in(self, label: int, rows: np.ndarray) -> np.ndarray:
        """Gives the host's time in a label's calls in each of a few rows, without reading all its calls."""
        if (table := self.record.calls.get(label)) is None:
            return np.zeros(len(rows))
        positions, order = np.unique(self.positions[rows], return_inverse=True)
        entries, found = table.columns["row"].find(positions)
        seconds = table.columns["seconds"][entries]
        return np.bincount(positions.searchsorted(found), seconds, len(positions))[order]

    def entries(self, table: str) -> tuple[np.ndarray, Table]:
        """Gives this stream's entries of a table with a `row` column, and their rows among the stream's."""
        entries = self.record.tables[table]
        rows = entries["row"]
        is_mine = rows < len(self._is_mine)  # a kill may come between a row and its entries
        is_mine[is_mine] = self._is_mine[rows[is_mine]]
        return self._own_rows(rows[is_mine]), entries.where(is_mine)

    def _entries_of(self, table: str, key: str, number: int, value: str) -> Iterator[_Entries]:
        """Yields the rows and values of this stream's entries whose `key` is `number`, piece by piece."""
        for piece in self.record.tables[table].pieces():
            chosen = np.flatnonzero((piece[key] == number) & (piece["row"] < len(self._is_mine)))
            if len(chosen := chosen[self._is_mine[piece["row"][chosen]]]):
                yield self._own_rows(piece["row"][chosen]), piece[value][chosen]

    def _counted(self, name: str) -> Iterator[_Entries]:
        if name in (names := self.record.quantity_names):
            yield from self._entries_of("quantities", "quantity", names.index(name), "value")

    def quantity(self, name: str) -> np.ndarray | None:
        """Gives how much of a quantity, such as "samples", each row has. None if it was never counted."""
        amounts = None
        for rows, values in self._counted(name):
            amounts = np.zeros(len(self.rows)) if amounts is None else amounts
            np.add.at(amounts, rows, values)
        return amounts

    def rows_with(self, quantity: str) -> np.ndarray:
        """Gives the rows in which a quantity was counted, even as 0."""
        return np.concatenate([np.zeros(0, int), *(rows for rows, _ in self._counted(quantity))])

    @cached_property
    def samples(self) -> Samples:
        """The stack samples of the loop, and of the workers that it waited for."""
        return samples_of(self)

    def counter(self, name: str, key: str) -> np.ndarray:
        """Gives a system counter's samples that were taken in this stream's rows, start-up aside."""
        record = self.record
        samples = record.samples[record.samples["counter"] == COUNTERS.index((name, key))]
        if not len(samples):
            return samples
        is_counted = self._is_mine.copy()
        is_counted[self.positions[self.is_start_up]] = False
        rows = np.searchsorted(np.maximum.accumulate(record.rows["start"]), samples["time"]) - 1
        return samples[(rows >= 0) & is_counted[rows]]

    def per_row(self, calls: Calls) -> np.ndarray:
        """Gives the calls' seconds in each row, as float32 like the phases."""
        seconds = np.zeros(len(self.rows), np.float32)
        np.add.at(seconds, calls.row, calls.seconds)
        return seconds

    def _own_rows(self, positions: np.ndarray) -> np.ndarray:
        """Turns rows of the record, which must be this stream's, into rows of the stream."""
        return positions if len(self.rows) == len(self._is_mine) else self._rows_so_far[positions]

    @cached_property
    def _rows_so_far(self) -> np.ndarray:
        return np.cumsum(self._is_mine, dtype=np.int32) - 1

    @cached_property
    def device(self) -> tuple[np.ndarray, Matrix]:
        """The rows that have device times, and those times by phase."""
        rows, entries = self.entries("device")
        return rows, entries.matrix("phases")

    @cached_property
    def has_device_time(self) -> np.ndarray:
        has_time = np.zeros(len(self.rows), bool)
        has_time[self.device[0]] = True
        return has_time

    @cached_property
    def is_paced_by_device(self) -> bool:
        return 2 * len(self.device[0]) > len(self.rows)

    @cached_property
    def paced(self) -> Matrix:
        """Seconds by phase on the clock that sets the pace: the GPU's, if most rows have its times."""
        if not self.is_paced_by_device:
            return self.phases
        rows, on_device = self.device
        columns = []
        for index in range(len(PHASES)):
            seconds = self.phases[:, index]
            seconds[rows] = on_device[:, index]
            columns.append(self._kept(seconds))
        return Matrix(columns)

    @cached_property
    def seconds(self) -> np.ndarray:
        """Each row's length on the clock that sets the pace."""
        return self.paced.row_sums() if self.is_paced_by_device else self.host_seconds

    def paced_callback(self, label: int) -> Calls | None:
        """Gives a callback's calls on the clock that sets the pace. On a GPU, an entry is one row's calls."""
        calls = self.calls_of(label)
        if calls is None or not self.is_paced_by_device:
            return calls
        counts = np.zeros(len(self.rows), calls.count.dtype)
        np.add.at(counts, calls.row, calls.count)
        called = np.flatnonzero(counts).astype(np.int32)
        return Calls(calls.label, called, counts[called], self.on_device(label)[called])

    def on_device(self, callback: int) -> Column:
        """Gives the GPU's seconds in each row for a callback that has calls."""
        if callback not in self._on_device:
            calls = self.calls_of(callback)
            assert calls
            # Older records have only the phase's device time, which its callbacks then share.
            phase, seconds = calls.label.phase, self.per_row(calls)
            seconds *= np.minimum(1, self.paced[:, phase] / np.maximum(self.phases[:, phase], 1e-9))
            for rows, timed in self._entries_of("device_calls", "label", callback, "seconds"):
                seconds[rows] = timed
            self._on_device[callback] = self._kept(seconds)
        return self._on_device[callback]

    def _kept(self, series: np.ndarray) -> Column:
        """Keeps a series where a long one takes no memory."""
        column = Column(series.dtype, self._spool)
        column.append(series)
        return column

    @cached_property
    def attempts_first_steps(self) -> np.ndarray:
        firsts = (rows.start + self.is_step[rows].argmax() for rows in self._attempts())
        return np.fromiter(firsts, int)

    def _attempts(self) -> list[slice]:
        """The rows of each attempt that has steps."""
        starts = self.positions.searchsorted(np.array(self.record.attempt_starts, np.int32)).tolist()
        return [rows for rows in map(slice, starts, [*starts[1:], None]) if self.is_step[rows].any()]

    @cached_property
    def is_start_up(self) -> np.ndarray:
        """Each attempt's first steps, and as many more as stay slow, with all that comes before them."""
        is_start_up = np.zeros(len(self.rows), bool)
        for rows in self._attempts():
            seconds = self.seconds[rows][self.is_step[rows]]
            count = min(START_UP_STEPS, (len(seconds) + 2) // 4)
            is_slow = seconds[count : len(seconds) // 5] > 2 * median(seconds)
            count += int(np.append(is_slow, False).argmin())
            steps = np.flatnonzero(self.is_step[rows])
            is_start_up[rows][: steps[count - 1] + 1 if count else steps[0]] = True
        return is_start_up

    @cached_property
    def follows_traced(self) -> np.ndarray:
        follows = np.zeros(len(self.rows), bool)
        follows[self.is_step] = np.append(False, self.is_traced[self.is_step])[:-1]
        return follows

    @cached_property
    def is_usual(self) -> np.ndarray:
        """The steps that conclusions rest on. Compiling and traced ones count only for want of others."""
        is_usual = self.is_step & ~self.is_start_up
        conditions = [~self.has_compiled, ~self.is_traced]
        if self.is_paced_by_device:
            # A cycle ends by emptying the GPU's queue, so nothing covers the next step's start.
            conditions += [self.has_device_time, ~self.follows_traced]
        for condition in conditions:
            if (is_usual & condition).any():
                is_usual &= condition
        return is_usual

    @cached_property
    def usual_step_s(self) -> float:
        return median(self.seconds[self.is_usual])

    @cached_property
    def steady_s(self) -> float:
        """What the stream would have taken without start-up and without the profiler."""
        return self.steady_part_s(self.without_profiler) if self.step_count else 0.0

    def steady_part_s(self, seconds: np.ndarray) -> float:
        """Sums `seconds` over all rows, without what start-up and tracing added."""
        return self.in_steps_s(seconds) + float(seconds[~self.is_step & ~self.is_start_up].sum())

    @property
    def without_profiler(self) -> np.ndarray:
        return self.seconds - self.paced[:, _PROFILER]

    @cached_property
    def _other_steps(self) -> np.ndarray:
        return np.flatnonzero(self.is_step & ~self.is_usual)

    def in_steps_s(self, seconds: np.ndarray) -> float:
        """Sums `seconds` over the steps. Start-up and traced ones count no more than usual ones would."""
        usual, others = seconds[self.is_usual], seconds[self._other_steps]
        usual_s, others_s = float(usual.sum(dtype=np.float64)), float(others.sum(dtype=np.float64))
        return usual_s + min(others_s, usual_s / len(usual) * len(others))


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    """Halves the memory of step numbers, unless their differences might overflow."""
    return (
        numbers.astype(np.int32) if 0 <= numbers.min(initial=0) <= numbers.max(initial=0) < 2**31 else numbers
    )


def streams_of(record: Record) -> list[Stream]:
    streams = (Stream(record, index) for index in range(len(record.loaders)))
    return [stream for stream in streams if len(stream.rows)]
