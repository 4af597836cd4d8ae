"""What a trace says, in brief: operators and kernels by phase, and how busy the GPU was."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from operator import attrgetter

from msgspec import Struct

from .assemble import DATA_WAIT
from .callers import Callers
from .collectives import GLOO, Series, collectives_in
from .device_work import DeviceWork
from .gpu import GpuDetail, GpuTotals, add_details, add_totals, describe_gpu
from .idle import LOADER
from .intervals import Intervals
from .model import ModelWork, add_models, describe_model
from .nesting import Parents, Tracks, parents_in, tracks, with_ancestors
from .repairs import STEP
from .trace_file import DEVICE_WORK, LAUNCHES, UNTIMED, Event, Trace

# A digest without `has_all_rows` holds only so many of each place's largest.
_CUT_AT = 25
_LOST_SHARE = 0.02
_HOST_WORK = LAUNCHES | {"cpu_op"}
_LOOP = frozenset({"phase", "callback", "marker"})

# The phase, then the callbacks and markers inside it.
Place = tuple[str, ...]


class Work(Struct):
    """The calls of one operator or kernel in one place."""

    place: Place
    name: str
    count: int
    self_s: float


class PlaceTime(Struct):
    place: Place
    self_s: float


class Digest(Struct):
    """What one or more traces say. Run folders hold digests, so a new field needs a default."""

    steps: int = 0
    places: list[PlaceTime] = []
    operators: list[Work] = []
    kernels: list[Work] = []
    gpu: GpuTotals | None = None
    has_all_rows: bool = False
    gpu_detail: GpuDetail | None = None
    # Those that were launched, and that the trace lacks or has no time for.
    lost_kernels: int = 0
    # Those of one trace. They are matched between ranks, not added up.
    collectives: list[Series] = []
    # What the steps took, and their wait for a DataLoader, with the name that torch gives that wait.
    steps_s: float = 0.0
    data_s: float = 0.0
    loader: str = ""
    model: ModelWork | None = None

    @property
    def lacks_many_kernels(self) -> bool:
        return self.lost_kernels > _LOST_SHARE * (self.gpu["kernels"] if self.gpu else 0)

    @property
    def is_mostly_start_up(self) -> bool:
        """Whether it has no steps, and the GPU spends most of it waiting for long CUDA calls."""
        if self.steps or not self.gpu or not self.gpu_detail:
            return False
        in_calls_s = sum(source.seconds for source in self.gpu_detail.sources["other"])
        return 2 * in_calls_s > self.gpu["idle_s"] + self.gpu["busy_s"] + self.gpu["copy_s"]

    @classmethod
    def merge(cls, digests: list["Digest"]) -> "Digest":
        """Adds up the digests of several cycles. A row that some of them have lost is left out."""
        gpus = [one.gpu for one in digests if one.gpu]
        details = [one.gpu_detail for one in digests if one.gpu_detail]
        return cls(
            steps=sum(one.steps for one in digests),
            places=[place for one in digests for place in one.places],
            operators=_whole_rows([(one.operators, one.has_all_rows) for one in digests]),
            kernels=_whole_rows([(one.kernels, one.has_all_rows) for one in digests]),
            gpu=add_totals(gpus) if gpus else None,
            has_all_rows=True,
            gpu_detail=add_details(details) if gpus and len(details) == len(gpus) else None,
            lost_kernels=sum(one.lost_kernels for one in digests),
            steps_s=sum(one.steps_s for one in digests),
            data_s=sum(one.data_s for one in digests),
            model=add_models([one.model for one in digests if one.model]),
            loader=digests[-1].loader if digests else "",
        )


def add_up(rows: Iterable[Work]) -> list[Work]:
    """Gives one row for each place and name."""
    totals: dict[tuple[Place, str], Work] = {}
    for row in rows:
        total = totals.setdefault((row.place, row.name), Work(row.place, row.name, 0, 0.0))
        total.count += row.count
        total.self_s += row.self_s
    return list(totals.values())


def _whole_rows(tables: list[tuple[list[Work], bool]]) -> list[Work]:
    """Adds up tables, each given with whether it has all its rows.

    A row that a cut table lacks is left out of its phase, if it ran in that place in another cycle or could
    have had 1% of its time there.
    """
    totals = add_up(row for rows, _ in tables for row in rows)
    seen = {(row.place, row.name) for row in totals}
    by_phase = add_up(Work(row.place[:1], row.name, row.count, row.self_s) for row in totals)
    incomplete = set()
    for rows in (rows for rows, has_all_rows in tables if not has_all_rows):
        for place in {row.place for row in rows}:
            kept = {row.name: row.self_s for row in rows if row.place == place}
            for row in by_phase:
                is_cut = len(kept) >= _CUT_AT and row.place == place[:1] and row.name not in kept
                if is_cut and ((place, row.name) in seen or min(kept.values()) > 0.01 * row.self_s):
                    incomplete.add((row.place, row.name))
    return [row for row in totals if (row.place[:1], row.name) not in incomplete]


def steps_in(spans: list[Event]) -> list[Event]:
    """Finds the spans that torch.profiler puts around each step."""
    return [e for e in spans if e.name.startswith(STEP) and e.cat in ("user_annotation", "cpu_op")]


def digest(trace: Trace) -> Digest:
    """Sums up a trace."""
    return digest_with_steps(trace)[0]


def digest_with_steps(trace: Trace) -> tuple[Digest, list[Event]]:
    spans, on_host, others = _sorted_out(trace.events)
    steps = steps_in(others)
    index = PhaseIndex(others, steps)
    operators = tracks(on_host)
    parents = {thread: parents_in(track) for thread, track in operators.items()}
    work, callers = DeviceWork(others), Callers(spans)
    gpu, detail = describe_gpu(trace, spans, steps, work, callers) if work.kernels else (None, None)
    thread = (steps[0].pid, steps[0].tid) if steps else None
    loads = [span for span in others if span.name.startswith(LOADER) and (span.pid, span.tid) == thread]
    summed_up = Digest(
        steps=len(steps),
        places=[PlaceTime(place, time / 1e6) for place, time in index.times.items()],
        operators=_operators(operators, parents, index),
        kernels=add_up(Work(index.place_of(e), e.name, 1, (e.dur or 0.0) / 1e6) for e in work.kernels),
        gpu=gpu,
        has_all_rows=True,
        gpu_detail=detail,
        lost_kernels=max(work.lost_kernels(), trace.header.get(UNTIMED, 0)),
        collectives=collectives_in(
            spans, others, steps, work, callers, lambda event: index.place_of(event)[0]
        ),
        steps_s=Intervals.of(steps).seconds,
        data_s=Intervals.of(loads).seconds,
        model=describe_model(trace, operators, parents, others, steps, work),
        loader=loads[0].name if loads else "",
    )
    return summed_up, steps


def _sorted_out(events: list[Event]) -> tuple[list[Event], list[Event], list[Event]]:
    """Gives the spans, those of them that are the host's work, and those that are no plain operators.

    A pass over millions of events is slow, and most passes look only for the last kind.
    """
    spans, on_host, others = [], [], []
    is_plain = cache(lambda name: not name.startswith((STEP, LOADER, GLOO, DATA_WAIT)))
    for event in events:
        if event.ph != "X":
            continue
        spans.append(event)
        if event.cat == "cpu_op" and is_plain(event.name):
            on_host.append(event)
            continue
        others.append(event)
        if event.cat in _HOST_WORK and event.name != DATA_WAIT and not event.name.startswith(STEP):
            on_host.append(event)
    return spans, on_host, others


class PhaseIndex:
    """Where the training thread was at each moment. Other threads' work, backward above all, goes by it."""

    def __init__(self, spans: list[Event], steps: list[Event]) -> None:
        thread = (steps[0].pid, steps[0].tid) if steps else None
        # On a GPU, a hook on autograd's thread may have marked the phase `backward`.
        ours = [
            e for e in spans if e.cat in _LOOP and thread and ((e.pid, e.tid) == thread or e.cat == "phase")
        ]
        ours.sort(key=lambda event: (event.start, -event.end))
        self._launches = {event.ids().correlation: event.start for event in spans if event.cat in LAUNCHES}
        self._launches.pop(None, None)
        # A trace that torch alone wrote has no phases.
        self._outside: Place = ("other",) if ours else ("",)
        changes: list[tuple[float, float, Place]] = []
        places: dict[int, Place] = {}
        for event, ancestors in with_ancestors(ours):
            outer = places[id(ancestors[-1])] if ancestors else self._outside
            if event.cat == "marker":
                places[id(event)] = (*outer, event.name)
            else:
                phase = str(event.arguments().get("phase", event.name))
                places[id(event)] = (phase,) if event.cat == "phase" else (phase, event.name)
            changes += [
                (event.start, len(ancestors), places[id(event)]),
                (event.end, -1 - len(ancestors), outer),
            ]
        changes.sort(key=lambda change: change[:2])
        self._times = [time for time, _, _ in changes]
        self._places = [place for _, _, place in changes]
        self.times: dict[Place, float] = defaultdict(float)
        for place, start, end in zip(self._places, self._times, self._times[1:], strict=False):
            if place != self._outside:
                self.times[place] += end - start
        whole = sum(event.dur or 0.0 for event in (*steps, *(e for e in spans if e.cat == "step")))
        self.times[self._outside] = max(0.0, whole - sum(self.times.values()))

    def place_of(self, event: Event) -> Place:
        """Where the training thread was when the event began or, for work on a device, was launched."""
        time = self._launches.get(event.ids().correlation) if event.cat in DEVICE_WORK else event.start
        if time is None:  # launched before the trace began, so in none of its phases
            return ("",)
        return self.place_at(time)

    def place_at(self, time: float) -> Place:
        index = bisect_right(self._times, time) - 1
        return self._places[index] if index >= 0 else self._outside

    def stretches(self, track: list[Event]) -> Iterator[tuple[Place, slice]]:
        """Cuts a sorted track wherever the place changes."""
        first = 0
        while first < len(track):
            change = bisect_right(self._times, track[first].start)
            until = self._times[change] if change < len(self._times) else math.inf
            end = bisect_left(track, until, first, key=attrgetter("ts"))
            yield self.place_at(track[first].start), slice(first, end)
            first = end


def _operators(operators: Tracks, parents: Parents, index: PhaseIndex) -> list[Work]:
    """Adds up the host's calls by place and name, each without the calls inside it."""
    calls: dict[tuple[Place, str], Work] = {}
    for thread, track in operators.items():
        lengths = [event.dur or 0.0 for event in track]
        own = lengths.copy()
        for parent, length in zip(parents[thread], lengths, strict=True):
            if parent is not None:
                own[parent] -= length
        for place, part in index.stretches(track):
            by_name = defaultdict(list)
            for event, microseconds in zip(track[part], own[part], strict=True):
                by_name[event.name].append(microseconds if microseconds > 0 else 0.0)
            for name, times in by_name.items():
                row = calls.get((place, name)) or calls.setdefault((place, name), Work(place, name, 0, 0.0))
                row.count += len(times)
                row.self_s += sum(times) / 1e6
    return list(calls.values())
