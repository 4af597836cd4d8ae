"""A stream's stack samples, scaled to the times that were measured, and summed by line."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..phases import PHASES
from ..store.schema import ACTIVITY_UNKNOWN, WAITING
from .report import Where
from .stacks import Blame, blame

if TYPE_CHECKING:
    from .streams import Stream

# Samples that cover less of a phase than this do not speak for the rest of it.
_LEAST_COVERAGE = 0.5
# A row is long in a phase from this many times the mean. Long rows are alike within the next factor.
_LONG, _ALIKE = 2, 4
_PROFILER = PHASES.index("profiler")
_ENTRY = np.dtype(
    [
        ("row", "i8"),  # among the stream's
        ("phase", "u1"),
        ("label", "i4"),  # -1 in a worker, like the marker
        ("marker", "i4"),
        ("stack", "u4"),
        ("activity", "u1"),
        ("in_worker", "?"),
        ("seconds", "f8"),
    ]
)


@dataclass(frozen=True)
class Line:
    """The samples that blame one line."""

    file: str
    line: int
    function: str
    source: str | None
    is_users: bool
    in_worker: bool
    calls: str | None
    seconds: float
    waiting_s: float | None
    count: int

    @property
    def where(self) -> Where:
        return Where(file=self.file, line=self.line, function=self.function)

    @property
    def waits(self) -> bool:
        """Whether it mostly waits, for I/O or a lock, and does not compute."""
        # On a busy machine, a sleeper that has woken and has no core yet looks as if it ran.
        return self.calls == "time.sleep" or 2 * (self.waiting_s or 0) > self.seconds


@dataclass(frozen=True)
class Samples:
    """Entries whose seconds add up to no more than the loop's time. Index it with a mask to choose some."""

    entries: np.ndarray
    blames: dict[int, Blame]  # by stack
    sources: dict[tuple[str, int], str]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Samples":
        return Samples(self.entries[chosen], self.blames, self.sources)

    @property
    def seconds(self) -> float:
        return float(self.entries["seconds"].sum())

    def in_rows(self, is_chosen: np.ndarray) -> "Samples":
        return self[is_chosen[self.entries["row"]]]

    def in_phase(self, phase: str) -> "Samples":
        return self[self.entries["phase"] == PHASES.index(phase)]

    def have(self, test: Callable[[Blame], bool]) -> np.ndarray:
        """Gives the mask of the entries whose stack passes the test."""
        return np.isin(self.entries["stack"], [stack for stack, one in self.blames.items() if test(one)])

    def are_in_gc_collect(self) -> np.ndarray:
        """Gives the mask of the entries in `gc.collect`. A library's gc callback hides that call's name."""
        return self.have(
            lambda one: (
                one.calls == "gc.collect" or "gc.collect(" in self.sources.get((one.file, one.line), "")
            )
        )

    def lines(self) -> list[Line]:
        """Sums the entries by line, largest first."""
        groups = defaultdict(list)
        columns = ["stack", "in_worker", "activity", "seconds"]
        for stack, in_worker, activity, seconds in self.entries[columns].tolist():
            blamed = self.blames[stack]
            groups[blamed.file, blamed.line, in_worker].append((blamed, activity, seconds))
        lines = [self._line(in_worker, group) for (_, _, in_worker), group in groups.items()]
        return sorted((line for line in lines if line.seconds > 0), key=lambda line: -line.seconds)

    def _line(self, in_worker: bool, group: list[tuple[Blame, int, float]]) -> Line:
        by_call: defaultdict[str | None, float] = defaultdict(float)
        by_activity: defaultdict[int, float] = defaultdict(float)
        for blamed, activity, seconds in group:
            by_call[blamed.calls] += seconds
            by_activity[activity] += seconds
        first = group[0][0]
        return Line(
            file=first.file,
            line=first.line,
            function=Counter(blamed.function for blamed, _, _ in group).most_common(1)[0][0],
            source=self.sources.get((first.file, first.line)) or None,
            is_users=first.is_users,
            in_worker=in_worker,
            calls=max(by_call, key=by_call.__getitem__),
            seconds=sum(by_call.values()),
            waiting_s=None if set(by_activity) == {ACTIVITY_UNKNOWN} else by_activity[WAITING],
            count=len(group),
        )


def samples_of(stream: "Stream") -> Samples:
    record = stream.record
    loop, workers = _of_loop(stream), _of_workers(stream)
    blames = {
        stack: blame(record.stacks[stack]) for stack in {*loop["stack"].tolist(), *workers["stack"].tolist()}
    }
    _scale_to_the_timings(loop, stream, blames)
    is_wait = Samples(loop, blames, {}).have(lambda one: one.waits_for_workers)
    workers = _in_place_of_waits(stream, workers, loop, is_wait)
    entries = np.concatenate([loop, workers])
    return Samples(entries[entries["seconds"] > 0], blames, record.sources)


def samples_of_row(stream: "Stream", row: int) -> Samples:
    """Gives one row's samples. They divide that row's phases, and stand for no other row."""
    samples = stream.stacks[stream.stacks.entries["row"] == row]
    samples.entries["seconds"] *= _scales(samples.entries["phase"], samples.entries, stream.host.phases[row])
    return samples


def _entries(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    entries = np.zeros(len(table), _ENTRY)
    entries["label"] = entries["marker"] = -1
    for column in set(_ENTRY.names or ()).intersection(table.dtype.names or ()):
        entries[column] = table[column]
    entries["row"] = rows
    return entries


def _of_loop(stream: "Stream") -> np.ndarray:
    rows, table = stream.entries("stack_samples")
    entries = _entries(table, rows)
    entries["phase"] = np.array([label.phase for label in stream.record.labels], int)[entries["label"]]
    return entries[entries["phase"] != _PROFILER]


def _scale_to_the_timings(entries: np.ndarray, stream: "Stream", blames: dict[int, Blame]) -> None:
    """Each phase's and callback's time is known exactly, so the loop's samples only divide it."""
    # Usual steps, other steps and the time between steps each have a mix of their own, and so do long rows.
    kinds = stream.is_step.astype(np.int8) + stream.is_usual
    for phase in np.unique(entries["phase"]):
        is_chosen, timed = entries["phase"] == phase, stream.host.phases[:, phase]
        own = entries[is_chosen]
        means = np.bincount(kinds, timed) / np.bincount(kinds).clip(1)
        sizes = np.ceil(np.emath.logn(_ALIKE, (timed / (_LONG * means).clip(1e-9)[kinds]).clip(1)))
        groups = 3 * sizes.astype(int) + kinds
        own["seconds"] *= _scales(groups[own["row"]], own, np.bincount(groups, timed))
        # A line that was seen in one long row may have run only there.
        is_single = (sizes[own["row"]] > 0) & _are_in_one_row(own, blames)
        own["seconds"][is_single] *= _scales(own["row"], own, timed).clip(max=1)[is_single]
        entries[is_chosen] = own
    for label in np.unique(entries["label"]).tolist():
        if stream.record.labels[label].kind == "callback" and (calls := stream.calls_of(label)):
            is_chosen = entries["label"] == label
            sampled_s = max(entries["seconds"][is_chosen].sum(), 1e-9)
            entries["seconds"][is_chosen] *= min(1.0, calls.seconds.sum(dtype=np.float64) / sampled_s)


def _scales(groups: np.ndarray, entries: np.ndarray, timed: np.ndarray) -> np.ndarray:
    """Gives the factor for each entry that makes its group add up to the group's measured time."""
    sampled = np.bincount(groups, entries["seconds"])[groups]
    return np.minimum(timed[groups] / sampled.clip(1e-9), 1 / _LEAST_COVERAGE)


def _are_in_one_row(entries: np.ndarray, blames: dict[int, Blame]) -> np.ndarray:
    """Gives the mask of the entries whose line was seen in no other row."""
    lines = [(blames[stack].file, blames[stack].line) for stack in entries["stack"].tolist()]
    rows = Counter(line for line, _ in set(zip(lines, entries["row"].tolist(), strict=True)))
    return np.array([rows[line] == 1 for line in lines])


def _of_workers(stream: "Stream") -> np.ndarray:
    """Gives the workers' samples that were taken during the stream's rows."""
    if not len(table := stream.record.tables["worker_samples"]):
        return np.zeros(0, _ENTRY)
    starts = stream.record.rows["start"]
    order = np.argsort(starts, kind="stable")
    positions = order[(np.searchsorted(starts, table["time"], "right", sorter=order) - 1).clip(0)]
    is_mine = np.isin(positions, stream.positions)
    entries = _entries(table[is_mine], np.searchsorted(stream.positions, positions[is_mine]))
    entries["in_worker"] = True
    return entries


def _in_place_of_waits(
    stream: "Stream", workers: np.ndarray, loop: np.ndarray, is_wait: np.ndarray
) -> np.ndarray:
    """Moves the seconds that the loop waited for workers from its own samples to theirs."""
    waited_s = loop["seconds"][is_wait].sum()
    if not len(workers) or not waited_s:
        return workers[:0]
    phase = np.bincount(loop["phase"][is_wait], loop["seconds"][is_wait]).argmax()
    workers["phase"] = phase
    busy_s = workers["seconds"].sum()
    # Work matters as far as the loop waits during the next steps, whose batches it prepares.
    ahead = max(1, stream.loader.get("num_workers", 1)) * stream.loader.get("prefetch_factor", 2)
    first, last = workers["row"], np.minimum(workers["row"] + ahead + 1, len(stream.rows))
    waits, times = (
        np.r_[0, np.cumsum(one, dtype=np.float64)]
        for one in (stream.host.phases[:, phase], stream.times.seconds)
    )
    workers["seconds"] *= (waits[last] - waits[first]) / (times[last] - times[first]).clip(1e-9)
    moved_s = min(waited_s, busy_s) if workers["seconds"].any() else 0.0  # they also take time to start
    workers["seconds"] *= moved_s / max(workers["seconds"].sum(), 1e-12)
    loop["seconds"][is_wait] *= 1 - moved_s / waited_s
    return workers
