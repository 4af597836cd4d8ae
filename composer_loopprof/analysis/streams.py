"""A rank's record, cut into streams: the form that all analyses start from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..phases import GENERATE, LAUNCHING_PHASES, PHASES, PREFILL, ROLLOUT, goes_by_device
from ..store.reader import Record
from ..store.schema import BETWEEN_STEPS, COMPILED, COUNTERS, FIRST_IN_PASS, TRACED, LabelInfo
from .after_tracing import measured_share
from .samples import Samples, samples_of
from .times import Times
from .usual_steps import start_up_rows, usual_steps


@dataclass(frozen=True)
class Calls:
    """One label's calls in one stream. An entry stands for `count` calls that took `seconds` together."""

    label: LabelInfo
    row: np.ndarray  # among the stream's rows
    count: np.ndarray
    seconds: np.ndarray


class Stream:
    """One stream of a record. Its arrays have an entry for each row: a step, or a stretch between steps.

    `host` and `device` are its times on the two clocks, and `times` is the one that conclusions rest on.
    That is the GPU's where it was timed, because the host's times only show where it happened to wait.
    """

    def __init__(self, record: Record, index: int) -> None:
        self.record = record
        self.name = list(record.loaders)[index]
        self.loader: dict[str, Any] = record.loaders[self.name]
        self.expected = [record.labels[label] for stream, label in record.expected if stream == index]
        self._is_mine = record.rows["stream"] == index
        self.positions = np.flatnonzero(self._is_mine).astype(np.int32)  # of its rows among the record's
        self.rows = record.rows if self._is_mine.all() else record.rows.take(self.positions)
        self.numbers, self.epochs, flags = self.rows["step"], self.rows["epoch"], self.rows["flags"]
        self.is_step = flags & BETWEEN_STEPS == 0
        self.is_traced = flags & TRACED != 0
        self.has_compiled = flags & COMPILED != 0
        self.is_first = flags & FIRST_IN_PASS != 0
        self.step_count = int(self.is_step.sum())

        self.host = Times(self.rows["phases"])
        self.wall_s = float(self.host.seconds.sum())
        self.device, self.has_device_time = self._device_times()
        device_s = float(self.device.seconds[self.has_device_time].sum()) if self.device else 0.0
        timed_steps = int(self.has_device_time[self.is_step].sum())
        self.is_on_device = goes_by_device(timed_steps, self.step_count, device_s)
        self.times = self.device if self.device and self.is_on_device else self.host
        self._callbacks_on_device: dict[int, np.ndarray] = {}

    def _device_times(self) -> tuple[Times | None, np.ndarray]:
        """Gives the GPU's times, and the mask of the rows that have them. The others keep the host's."""
        rows, timed = self.entries("device")
        is_timed = np.zeros(len(self.rows), bool)
        if not len(rows):
            return None, is_timed
        phases = self.host.phases.copy(order="F")
        phases[rows], is_timed[rows] = timed["phases"], True
        return Times(phases), is_timed

    @property
    def restarts_workers(self) -> bool:
        return bool(self.loader.get("num_workers")) and not self.loader.get("persistent_workers")

    @property
    def trainer(self) -> str:
        """The host's name, such as "lightning" or "plain". Advice names only that one's settings."""
        return self.record.header.host

    @property
    def cores(self) -> int:
        """This rank's part of the node's cores."""
        machine = self.record.header.machine
        return max(1, (machine.get("cores") or 1) // (machine.get("local_world_size") or 1))

    @cached_property
    def trains(self) -> bool:
        return self.name == "train" or bool(self.host.phase("backward").any())

    @property
    def is_rollout(self) -> bool:
        """Whether it makes the data for training, so that none of it is known to be lost time."""
        return self.name == ROLLOUT and not self.trains

    @cached_property
    def generates(self) -> bool:
        """Whether its steps are calls of `generate`, and not those of a loop that only has that name."""
        return self.name == GENERATE and any(one.label.name == PREFILL for one in self.calls("marker"))

    def calls(self, kind: str) -> Iterator[Calls]:
        """Gives the calls of each label of a kind."""
        for index, label in enumerate(self.record.labels):
            if label.kind == kind and (calls := self.calls_of(index)):
                yield calls

    def calls_of(self, label: int) -> Calls | None:
        if (table := self.record.calls.get(label)) is None:
            return None
        rows = table["row"]
        if len(self.rows) < len(self.record.rows):
            table = table.compress(self._is_mine[rows])
            rows = self._own_rows(table["row"])
        if not len(rows):
            return None
        return Calls(self.record.labels[label], rows, table["count"], table["seconds"])

    def seconds_in(self, label: int, rows: np.ndarray) -> np.ndarray:
        """Gives the host's time in a label's calls in each of a few rows."""
        if (table := self.record.calls.get(label)) is None:
            return np.zeros(len(rows))
        firsts, ends = (table["row"].searchsorted(self.positions[rows], side) for side in ("left", "right"))
        return np.array([table["seconds"][one].sum() for one in map(slice, firsts, ends)], np.float64)

    def entries(self, table: str, **wanted: int) -> tuple[np.ndarray, np.ndarray]:
        """Gives this stream's entries of a table with a `row` column: their rows in the stream, and them.

        `wanted` chooses by other columns, as in `entries("device_calls", label=3)`.
        """
        entries = self.record.tables[table]
        is_chosen = entries["row"] < len(self._is_mine)  # a kill may come between a row and its entries
        for column, value in wanted.items():
            is_chosen &= entries[column] == value
        is_chosen[is_chosen] = self._is_mine[entries["row"][is_chosen]]
        entries = entries.compress(is_chosen)
        return self._own_rows(entries["row"]), entries

    def _counted(self, quantity: str) -> tuple[np.ndarray, np.ndarray]:
        if quantity not in (names := self.record.quantity_names):
            return np.zeros(0, int), np.zeros(0)
        rows, entries = self.entries("quantities", quantity=names.index(quantity))
        return rows, entries["value"]

    def quantity(self, name: str) -> np.ndarray | None:
        """Gives how much of a quantity, such as "samples", each row has. None if it was never counted."""
        rows, values = self._counted(name)
        return np.bincount(rows, values, len(self.rows)) if len(rows) else None

    def rows_with(self, quantity: str) -> np.ndarray:
        """Gives the rows in which a quantity was counted, even as 0."""
        return self._counted(quantity)[0]

    @cached_property
    def stacks(self) -> Samples:
        """The stack samples of the loop, and of the workers that it waited for."""
        return samples_of(self)

    def counter(self, name: str, key: str) -> np.ndarray:
        """Gives a system counter's readings that were taken in this stream's rows, start-up aside."""
        record = self.record
        readings = record.counters[record.counters["counter"] == COUNTERS.index((name, key))]
        if not len(readings):
            return readings
        is_counted = self._is_mine.copy()
        is_counted[self.positions[self.is_start_up]] = False
        rows = np.searchsorted(np.maximum.accumulate(record.rows["start"]), readings["time"]) - 1
        return readings[(rows >= 0) & is_counted[rows]]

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

    def callback_calls(self, label: int) -> Calls | None:
        """Gives a callback's calls on the clock of `times`. On a GPU, an entry is one row's calls."""
        calls = self.calls_of(label)
        if calls is None or not self.is_on_device:
            return calls
        counts = np.zeros(len(self.rows), calls.count.dtype)
        np.add.at(counts, calls.row, calls.count)
        called = np.flatnonzero(counts)
        return Calls(calls.label, called, counts[called], self.callback_on_device(label)[called])

    def callback_on_device(self, label: int) -> np.ndarray:
        """Gives the GPU's seconds in each row for a callback that has calls."""
        if label not in self._callbacks_on_device:
            calls = self.calls_of(label)
            assert calls
            # Where a callback has no device time of its own, it gets its share of its phase's.
            phase, seconds = calls.label.phase, self.per_row(calls)
            seconds *= np.minimum(1, self.times.phases[:, phase] / self.host.phases[:, phase].clip(1e-9))
            rows, timed = self.entries("device_calls", label=label)
            seconds[rows] = timed["seconds"]
            self._callbacks_on_device[label] = seconds
        return self._callbacks_on_device[label]

    def attempts(self) -> list[slice]:
        """Gives the rows of each attempt that has steps."""
        starts = self.positions.searchsorted(np.array(self.record.attempt_starts, np.int32)).tolist()
        return [rows for rows in map(slice, starts, [*starts[1:], None]) if self.is_step[rows].any()]

    @cached_property
    def attempts_first_steps(self) -> np.ndarray:
        return np.fromiter((rows.start + self.is_step[rows].argmax() for rows in self.attempts()), int)

    @cached_property
    def is_start_up(self) -> np.ndarray:
        return start_up_rows(self)

    @cached_property
    def follows_traced(self) -> np.ndarray:
        follows = np.zeros(len(self.rows), bool)
        follows[self.is_step] = np.append(False, self.is_traced[self.is_step])[:-1]
        return follows

    @cached_property
    def is_usual(self) -> np.ndarray:
        return usual_steps(self)

    @cached_property
    def step_s(self) -> float:
        """The step time, which the views show and predictions start from. It is 0 without steps.

        It is the mean usual step without the profiler, with the time between steps spread over the steps.
        """
        return self.steady_s / self.step_count if self.step_count else 0.0

    @cached_property
    def median_step_s(self) -> float:
        """The middle one of the usual steps, by which a single step is judged to be long."""
        return float(np.median(self.times.seconds[self.is_usual]))

    @cached_property
    def steady_s(self) -> float:
        """What the stream would have taken without start-up and without the profiler."""
        return self.steady_part_s(self.without_profiler) if self.step_count else 0.0

    @cached_property
    def steady_phases(self) -> dict[str, float]:
        """Each phase's seconds without start-up, compiles and the profiler. Verdicts rest on these."""
        is_counted = self.is_step | ~self.has_compiled  # a step that compiles counts as a usual one
        total = self.steady_part_s if self.step_count else np.sum
        phases = (phase for phase in PHASES if phase != "profiler" and self.times.phase(phase).any())
        return {phase: float(total(self.own_seconds(phase) * is_counted)) for phase in phases}

    def steady_part_s(self, seconds: np.ndarray) -> float:
        """Sums `seconds` over all rows, without what start-up and tracing added."""
        return self.in_steps_s(seconds) + float(seconds[~self.is_step & ~self.is_start_up].sum())

    def in_steps_s(self, seconds: np.ndarray) -> float:
        """Sums `seconds` over the steps. Start-up and traced ones count no more than usual ones would."""
        usual, others = seconds[self.is_usual], seconds[self.is_step & ~self.is_usual]
        usual_s, others_s = float(usual.sum(dtype=np.float64)), float(others.sum(dtype=np.float64))
        return usual_s + min(others_s, usual_s / len(usual) * len(others))

    @property
    def without_profiler(self) -> np.ndarray:
        """Each row's seconds without those that the profiler took or added."""
        return self.times.seconds - self.times.phase("profiler") - self.added_after_tracing()

    def own_seconds(self, phase: str) -> np.ndarray:
        """Gives a copy of a phase's seconds in each row, without what the first trace has added for good."""
        added = self.added_after_tracing([phase]) if phase in LAUNCHING_PHASES else 0.0
        return self.times.phase(phase) - added

    def added_after_tracing(self, phases: Sequence[str] = LAUNCHING_PHASES) -> np.ndarray | float:
        """Gives the seconds in each row by which the first trace was measured to slow these phases."""
        if not (share := self.after_tracing_share):
            return 0.0
        added = share * sum(map(self.times.phase, phases))
        return np.where(self.is_after_first_trace & self.is_step, added, 0)

    @cached_property
    def after_tracing_share(self) -> float | None:
        return measured_share(self)

    @cached_property
    def is_after_first_trace(self) -> np.ndarray:
        """The rows from each attempt's first cycle on, whichever stream had that."""
        is_traced, starts = self.record.rows["flags"] & TRACED != 0, self.record.attempt_starts
        by_attempt = [np.logical_or.accumulate(part) for part in np.split(is_traced, starts[1:])]
        return np.concatenate(by_attempt)[self._is_mine]


def streams_of(record: Record) -> list[Stream]:
    streams = (Stream(record, index) for index in range(len(record.loaders)))
    return [stream for stream in streams if len(stream.rows)]
