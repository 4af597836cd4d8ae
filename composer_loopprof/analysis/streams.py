"""A rank's record, cut into streams: the form that all analyses start from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from ..phases import PHASES
from ..store.reader import Record
from ..store.schema import BETWEEN_STEPS, COMPILED, COUNTERS, FIRST_IN_PASS, TRACED, LabelInfo
from .samples import Samples, samples_of

START_UP_STEPS = 3
_PROFILER = PHASES.index("profiler")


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
    """

    def __init__(self, record: Record, index: int) -> None:
        self.record = record
        self.name = list(record.loaders)[index]
        self.loader: dict[str, Any] = record.loaders[self.name]
        self.expected = [record.labels[label] for stream, label in record.expected if stream == index]
        self._is_mine = record.rows["stream"] == index
        self.positions = np.flatnonzero(self._is_mine)
        self.rows = record.rows if self._is_mine.all() else record.rows[self._is_mine]
        self.phases = self.rows["phases"]
        self.host_seconds = self.phases.sum(axis=1, dtype=np.float64)
        self.numbers = self.rows["step"]
        flags = np.ascontiguousarray(self.rows["flags"])
        self.is_step = flags & BETWEEN_STEPS == 0
        self.is_traced = flags & TRACED != 0
        self.has_compiled = flags & COMPILED != 0
        self.is_first = flags & FIRST_IN_PASS != 0
        self.step_count = int(self.is_step.sum())

    @property
    def wall_s(self) -> float:
        return float(self.host_seconds.sum())

    @property
    def restarts_workers(self) -> bool:
        return bool(self.loader.get("num_workers")) and not self.loader.get("persistent_workers")

    @property
    def cores(self) -> int:
        """This rank's part of the node's cores."""
        machine = self.record.header.machine
        return max(1, (machine.get("cores") or 1) // (machine.get("local_world_size") or 1))

    @property
    def trains(self) -> bool:
        return self.name == "train" or bool(self.phases[:, PHASES.index("backward")].any())

    def calls(self, kind: str) -> Iterator[Calls]:
        """Gives the calls of each label of a kind in turn, so that they are never all in memory twice."""
        for index, label in enumerate(self.record.labels):
            if label.kind == kind and (calls := self.calls_of(index)):
                yield calls

    def calls_of(self, label: int) -> Calls | None:
        record = self.record
        entries = np.flatnonzero(record.call_labels == label)
        rows = record.call_rows[entries]
        if len(self.rows) < len(record.rows):
            is_mine = self._is_mine[rows]
            entries, rows = entries[is_mine], self._own_row[rows[is_mine]]
        if not len(entries):
            return None
        calls = record.calls.take(entries)
        return Calls(record.labels[label], rows, calls["count"], calls["seconds"].astype(np.float64))

    def calls_in(self, row: int) -> np.ndarray:
        position, rows = self.positions[row], self.record.call_rows
        first, last = rows.searchsorted(np.array([position, position + 1], rows.dtype))
        return self.record.calls[first:last]

    def entries(self, table: str) -> tuple[np.ndarray, np.ndarray]:
        """Gives this stream's entries of a table with a `row` column, and their rows among the stream's."""
        entries = self.record.tables[table]
        entries = entries[entries["row"] < len(self._is_mine)]  # a kill may come between the two
        entries = entries[self._is_mine[entries["row"]]]
        return np.searchsorted(self.positions, entries["row"]), entries

    def quantity(self, name: str) -> np.ndarray | None:
        """Gives how much of a quantity, such as "samples", each row has. None if it was never counted."""
        if name not in self.record.quantity_names:
            return None
        rows, entries = self.entries("quantities")
        chosen = entries["quantity"] == self.record.quantity_names.index(name)
        return np.bincount(rows[chosen], entries["value"][chosen], len(self.rows)) if chosen.any() else None

    @cached_property
    def samples(self) -> Samples:
        """The stack samples of the loop, and of the workers that it waited for."""
        return samples_of(self)

    def counter(self, name: str, key: str) -> np.ndarray:
        """Gives a system counter's samples that were taken in this stream's rows, start-up aside."""
        record = self.record
        samples = record.samples[record.samples["counter"] == COUNTERS.index((name, key))]
        rows = np.searchsorted(np.maximum.accumulate(record.rows["start"]), samples["time"]) - 1
        return samples[np.isin(rows, self.positions[~self.is_start_up])]

    def per_row(self, calls: Calls) -> np.ndarray:
        return np.bincount(calls.row, calls.seconds, len(self.rows))

    @cached_property
    def _own_row(self) -> np.ndarray:
        return np.cumsum(self._is_mine, dtype=np.int32) - 1

    @cached_property
    def device(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have device times, and those times by phase."""
        rows, entries = self.entries("device")
        return rows, entries["phases"]

    @cached_property
    def has_device_time(self) -> np.ndarray:
        return np.bincount(self.device[0], minlength=len(self.rows)) > 0

    @cached_property
    def is_paced_by_device(self) -> bool:
        return 2 * len(self.device[0]) > len(self.rows)

    @cached_property
    def paced(self) -> np.ndarray:
        """Seconds by phase on the clock that sets the pace: the GPU's, if most rows have its times."""
        if not self.is_paced_by_device:
            return self.phases
        rows, seconds = self.device
        paced = self.phases.copy()
        paced[rows] = seconds
        return paced

    @cached_property
    def seconds(self) -> np.ndarray:
        """Each row's length on the clock that sets the pace."""
        return self.paced.sum(axis=1, dtype=np.float64) if self.is_paced_by_device else self.host_seconds

    def paced_callback(self, label: int) -> Calls | None:
        """Gives a callback's calls on the clock that sets the pace. On a GPU, an entry is one row's calls."""
        calls = self.calls_of(label)
        if calls is None or not self.is_paced_by_device:
            return calls
        # Older records have only the phase's device time, which its callbacks then share.
        phase, seconds = calls.label.phase, self.per_row(calls)
        seconds *= np.minimum(1, self.paced[:, phase] / np.maximum(self.phases[:, phase], 1e-9))
        rows, entries = self._device_calls
        is_mine = entries["label"] == label
        seconds[rows[is_mine]] = entries["seconds"][is_mine]
        counts = np.bincount(calls.row, calls.count, len(self.rows)).astype(int)
        called = np.flatnonzero(counts)
        return Calls(calls.label, called, counts[called], seconds[called])

    @cached_property
    def _device_calls(self) -> tuple[np.ndarray, np.ndarray]:
        return self.entries("device_calls")

    @cached_property
    def attempts_first_steps(self) -> np.ndarray:
        return np.array([steps[0] for _, steps in self._attempts() if len(steps)], int)

    def _attempts(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each attempt's first row, and the rows of its steps."""
        starts = np.searchsorted(self.positions, self.record.attempt_starts)
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            yield start, start + np.flatnonzero(self.is_step[start:end])

    @cached_property
    def is_start_up(self) -> np.ndarray:
        """Each attempt's first steps, and as many more as stay slow, with all that comes before them."""
        is_start_up = np.zeros(len(self.rows), bool)
        for start, steps in self._attempts():
            if len(steps):
                count = min(START_UP_STEPS, (len(steps) + 2) // 4)
                seconds = self.seconds[steps]
                is_slow = seconds[count : len(steps) // 5] > 2 * np.median(seconds)
                count += len(list(takewhile(bool, is_slow)))
                end = steps[count - 1] + 1 if count else steps[0]
                is_start_up[start:end] = True
        return is_start_up

    @cached_property
    def follows_traced(self) -> np.ndarray:
        follows = np.zeros(len(self.rows), bool)
        steps = np.flatnonzero(self.is_step)
        follows[steps[1:]] = self.is_traced[steps[:-1]]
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
        return float(np.median(self.seconds[self.is_usual]))

    @cached_property
    def steady_s(self) -> float:
        """What the stream would have taken without start-up and without the profiler."""
        if not self.step_count:
            return 0.0
        own = self.without_profiler
        return self.in_steps_s(own) + float(own[~self.is_step & ~self.is_start_up].sum())

    @property
    def without_profiler(self) -> np.ndarray:
        return self.seconds - self.paced[:, _PROFILER]

    def in_steps_s(self, seconds: np.ndarray) -> float:
        """Sums `seconds` over the steps. Start-up and traced ones count no more than usual ones would."""
        usual, others = seconds[self.is_usual], seconds[self.is_step & ~self.is_usual]
        usual_s, others_s = float(usual.sum(dtype=np.float64)), float(others.sum(dtype=np.float64))
        return usual_s + min(others_s, usual_s / len(usual) * len(others))


def streams_of(record: Record) -> list[Stream]:
    streams = (Stream(record, index) for index in range(len(record.loaders)))
    return [stream for stream in streams if len(stream.rows)]
