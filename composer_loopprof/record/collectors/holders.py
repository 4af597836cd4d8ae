"""What holds the job's memory: in its first steps, while it grows, and when a GPU has run out."""

import pickle
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from msgspec import to_builtins

from ...memory.allocations import Line
from ...memory.snapshot import Snapshot, bytes_by_line
from ...store.schema import BETWEEN_STEPS, HELD_AT_FAILURE, HELD_BYTES, KEPT, TRACED, Holder
from .. import clock
from ..memory.history import History
from ..memory.host import resident_bytes
from ..memory.keepers import Lengths, keeper, lengths_of_containers
from ..recording import Recording
from ..timeline import Row
from .base import Collector, CollectorContext
from .memory import START_UP_STEPS

# A step's end is read while memory rises, after an eighth more steps, or after a pause. The pause is a
# twentieth of the run so far, within these limits.
_SHORTEST_PAUSE_NS, _LONGEST_PAUSE_NS = 200_000_000, 10**9
_LEAST_CHANGE = 0.01
# After so many new highs, which add so much, a search begins. It lasts until the next two, or gives up.
_HIGHS_BEFORE_SEARCH, _LEAST_GROWTH_BYTES = 3, 50 * 10**6
_HIGHS_IN_SEARCH, _MOST_SEARCHED_STEPS, _MOST_SEARCHES = 2, 100, 2
_MOST_LINES = 3
_WRITE_TIMEOUT_S = 10


@dataclass
class _Level:
    """What one device holds as steps end."""

    device: torch.device
    now: int = 0
    written: int = 0
    highest: int = 0
    # Since the start, or the latest search.
    highs: int = 0
    growth: int = 0
    searches: int = 0

    def rises_to(self, size: int, is_ours: bool) -> bool:
        """Takes a reading, and tells whether it is a new high. If it `is_ours`, the job has not grown."""
        self.now, before = size, self.highest
        if size <= (1 + _LEAST_CHANGE) * before:
            return False
        self.highest = size
        if before and not is_ours:
            self.highs, self.growth = self.highs + 1, self.growth + size - before
        return True


@dataclass
class _Search:
    """A few steps that are compared with their start, to see what has stayed."""

    level: _Level
    start_bytes: int
    lengths: Lengths
    lines: Counter[Line] = field(default_factory=Counter)
    steps: int = 0


class Holders(Collector):
    """A usual step pays for one look at the clock."""

    name = "search for what holds memory"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._levels = [_Level(torch.device("cpu"))]
        self._steps: Counter[int] = Counter()  # by stream
        self._due: Counter[int] = Counter()
        self._due_at = self._failures = 0
        self._was_traced = False
        self._search: _Search | None = None
        self._history: History | None = None
        self._start_up_steps = START_UP_STEPS  # those that are still to come
        self._hooks = ExitStack()

    def start(self, recording: Recording) -> None:
        recording.watch_rows(self._row_ends)

    def use_gpu(self, device: int) -> None:
        if self._history is None or self._history.device != device:
            self._levels[1:] = [_Level(torch.device("cuda", device))]
            self._history, self._start_up_steps = History(device), START_UP_STEPS
        self._history.watch_job(self._hooks)
        self._history.switch(self._start_up_steps > 0)

    def stop(self, succeeded: bool) -> None:
        with self._hooks:
            failures = self._failures
            for level in self._levels if self._search or not succeeded else ():
                level.now = self._read(level) or level.now
            if self._search:
                self._end_search(self._search, succeeded)
            if self._history and self._failures > failures and not succeeded:
                self._note_failure(self._history)

    def _row_ends(self, row: Row, position: int) -> None:
        # A step that an exception has left still holds all its tensors.
        if row.flags & BETWEEN_STEPS or self.context.timeline.error_site:
            return
        steps = self._steps[row.stream] = self._steps[row.stream] + 1
        self._was_traced = self._was_traced or bool(row.flags & TRACED)
        is_due = steps >= self._due[row.stream]
        if (now := clock.now()) >= self._due_at or is_due or self._search:
            age_ns = now - self.context.writer.origin
            self._due_at = now + min(max(_SHORTEST_PAUSE_NS, age_ns // 20), _LONGEST_PAUSE_NS)
            if is_due:
                self._due[row.stream] = steps + 1 + steps // 8
            with self.context.faults.guard(f"the {self.name}"):
                if self._read_levels(position, is_due):
                    self._due_at = 0
                self._go_on_searching()
            self._was_traced = bool(row.flags & TRACED)  # a cycle ends after its last row

    def _read(self, level: _Level) -> int | None:
        if level.device.type == "cpu":
            return resident_bytes()
        with suppress(KeyError):  # CUDA has not started
            stats = torch.cuda.memory_stats_as_nested_dict(level.device.index)
            self._failures = stats["num_ooms"]
            return int(stats["allocated_bytes"]["all"]["current"])
        return None

    def _read_levels(self, position: int, is_due: bool) -> bool:
        """Records what each device holds, and tells whether one has a new high."""
        has_risen = False
        for level in self._levels:
            if (size := self._read(level)) is None:
                continue
            kind = level.device.type
            has_risen |= level.rises_to(size, is_ours=self._was_traced and kind == "cpu")
            if is_due or abs(size - level.written) > _LEAST_CHANGE * level.written:
                level.written = size
                self.context.writer.add_quantities(position, {HELD_BYTES[kind]: size})
        return has_risen

    def _go_on_searching(self) -> None:
        if self._history and self._start_up_steps:
            self._start_up_steps -= 1
            self._due_at = 0
            if not self._start_up_steps:
                self._end_start_up(self._history)
        if search := self._search:
            search.steps += 1
            if search.level.highs >= _HIGHS_IN_SEARCH or search.steps >= _MOST_SEARCHED_STEPS:
                self._end_search(search, is_between_steps=True)
            return
        for level in reversed(self._levels):
            is_growing = level.highs >= _HIGHS_BEFORE_SEARCH and level.growth >= _LEAST_GROWTH_BYTES
            if is_growing and level.searches < _MOST_SEARCHES:
                level.highs, level.searches = 0, level.searches + 1
                self._search = search = _Search(level, level.now, lengths_of_containers())
                if self._history and level.device.type == "cuda":
                    search.lines = self._lines(self._history)
                    self._history.switch(True)
                return

    def _end_start_up(self, history: History) -> None:
        try:
            if self.context.tracer.rank_traces and (content := history.snapshot()):
                self.context.writer.submit(partial(self._save, content))
        finally:
            history.switch(False)

    def _lines(self, history: History) -> Counter[Line]:
        content = history.snapshot()
        return bytes_by_line(Snapshot(content["segments"], history.device).live) if content else Counter()

    def _end_search(self, search: _Search, is_between_steps: bool) -> None:
        level, self._search = search.level, None
        grown, level.highs, level.growth = level.now - search.start_bytes, 0, 0
        holders = []
        if self._history and level.device.type == "cuda":
            lines = self._lines(self._history) - search.lines
            if is_between_steps:  # else the history goes into the failure's snapshot
                self._history.switch(False)
            holders = [Holder(size, line) for line, size in lines.most_common(1) if 10 * size >= grown]
        if grown > 0 and (found := keeper(search.lengths, level.device, grown)):
            holders.append(found)
        if grown > 0 and holders:
            level.searches = _MOST_SEARCHES
            self.context.writer.add_event(KEPT, device=level.device.type, holders=to_builtins(holders))

    def _note_failure(self, history: History) -> None:
        """Takes a snapshot. The exception's traceback still holds the step's tensors."""
        held: list[Holder] = []
        stranding: list[Holder] = []
        if content := history.snapshot():
            snapshot = Snapshot(content, history.device)
            held = [
                Holder(size, line) for line, size in bytes_by_line(snapshot.live).most_common(_MOST_LINES)
            ]
            stranding = [Holder(size, line) for line, size in snapshot.stranded.most_common(1)]
            self.context.writer.run(partial(self._save, content), _WRITE_TIMEOUT_S)
        self.context.writer.add_event(
            HELD_AT_FAILURE, held=to_builtins(held), stranding=to_builtins(stranding)
        )

    def _save(self, content: Any) -> None:
        self.context.attempt.write_snapshot(pickle.dumps(content))
