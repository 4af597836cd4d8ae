"""What a trace says, in brief: operators and kernels by phase, and how busy the GPU was."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from msgspec import Struct

from .assemble import DATA_WAIT
from .nesting import tracks, with_ancestors
from .repairs import STEP
from .trace_file import DEVICE_WORK, LAUNCHES, Event, Trace

# A digest without `has_all_rows` holds only so many of each place's largest.
_CUT_AT = 25
_HOST_WORK = LAUNCHES | {"cpu_op"}
_LOOP = frozenset({"phase", "callback", "marker"})

Interval = tuple[float, float]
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


class GpuTotals(TypedDict):
    kernels: int
    kernel_s: float
    busy_s: float
    copy_s: float
    idle_s: float
    communication_kernels: int
    communication_s: float
    exposed_communication_s: float


class Digest(Struct):
    """What one or more traces say. Run folders hold digests, so a new field needs a default."""

    steps: int = 0
    places: list[PlaceTime] = []
    operators: list[Work] = []
    kernels: list[Work] = []
    gpu: GpuTotals | None = None
    has_all_rows: bool = False

    @classmethod
    def merge(cls, digests: list["Digest"]) -> "Digest":
        """Adds up the digests of several cycles. A row that some of them have lost is left out."""
        gpus = [one.gpu for one in digests if one.gpu]
        return cls(
            steps=sum(one.steps for one in digests),
            places=[place for one in digests for place in one.places],
            operators=_whole_rows([(one.operators, one.has_all_rows) for one in digests]),
            kernels=_whole_rows([(one.kernels, one.has_all_rows) for one in digests]),
            gpu=_add_gpu_totals(gpus) if gpus else None,
            has_all_rows=True,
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


def _add_gpu_totals(gpus: list[GpuTotals]) -> GpuTotals:
    # Each key is named, so that a ratio or a maximum that joins them is not summed by mistake.
    return GpuTotals(
        kernels=sum(gpu["kernels"] for gpu in gpus),
        kernel_s=sum(gpu["kernel_s"] for gpu in gpus),
        busy_s=sum(gpu["busy_s"] for gpu in gpus),
        copy_s=sum(gpu["copy_s"] for gpu in gpus),
        idle_s=sum(gpu["idle_s"] for gpu in gpus),
        communication_kernels=sum(gpu["communication_kernels"] for gpu in gpus),
        communication_s=sum(gpu["communication_s"] for gpu in gpus),
        exposed_communication_s=sum(gpu["exposed_communication_s"] for gpu in gpus),
    )


def steps_in(spans: list[Event]) -> list[Event]:
    """Finds the spans that torch.profiler puts around each step."""
    return [e for e in spans if e.name.startswith(STEP) and e.cat in ("user_annotation", "cpu_op")]


def digest(trace: Trace) -> Digest:
    """Sums up a trace."""
    spans = [event for event in trace.events if event.ph == "X"]
    steps = steps_in(spans)
    index = PhaseIndex(spans, steps)
    kernels = [event for event in spans if event.cat == "kernel"]
    return Digest(
        steps=len(steps),
        places=[PlaceTime(place, time / 1e6) for place, time in index.times.items()],
        operators=add_up(Work(index.place_of(e), e.name, 1, own / 1e6) for e, own in _self_times(spans)),
        kernels=add_up(Work(index.place_of(e), e.name, 1, (e.dur or 0.0) / 1e6) for e in kernels),
        gpu=_gpu(spans, kernels, steps) if kernels else None,
        has_all_rows=True,
    )


class PhaseIndex:
    """Where the training thread was at each moment. Other threads' work, backward above all, goes by it."""

    def __init__(self, spans: list[Event], steps: list[Event]) -> None:
        thread = (steps[0].pid, steps[0].tid) if steps else None
        ours = [event for event in spans if event.cat in _LOOP and (event.pid, event.tid) == thread]
        self._launches = {event.ids().correlation: event.start for event in spans if event.cat in LAUNCHES}
        # A trace that torch alone wrote has no phases.
        self._outside: Place = ("other",) if ours else ("",)
        changes: list[tuple[float, float, Place]] = []
        places: dict[int, Place] = {}
        for event, ancestors in with_ancestors(tracks(ours).get(thread, []) if thread else []):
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
        index = -1 if time is None else bisect_right(self._times, time) - 1
        return self._places[index] if index >= 0 else self._outside


def _self_times(spans: list[Event]) -> Iterable[tuple[Event, float]]:
    work = (e for e in spans if e.cat in _HOST_WORK and e.name != DATA_WAIT and not e.name.startswith(STEP))
    for track in tracks(work).values():
        own = {id(event): event.dur or 0.0 for event in track}
        for event, ancestors in with_ancestors(track):
            if ancestors:
                own[id(ancestors[-1])] -= event.dur or 0.0
        yield from ((event, max(0.0, own[id(event)])) for event in track)


def _covered(intervals: Iterable[Interval]) -> float:
    """The seconds in which at least one of the intervals runs."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6


def _gpu(spans: list[Event], kernels: list[Event], steps: list[Event]) -> GpuTotals:
    def covered(events: Iterable[Event]) -> float:
        return _covered((event.start, event.end) for event in events)

    def is_collective(kernel: Event) -> bool:
        return kernel.name.startswith(("nccl", "rccl"))

    collectives = list(filter(is_collective, kernels))
    busy = covered(kernels)
    work = [event for event in spans if event.cat in DEVICE_WORK]
    elapsed = covered([*steps, *work, *(event for event in spans if event.cat == "step")] if steps else spans)
    return {
        "kernels": len(kernels),
        "kernel_s": sum(kernel.dur or 0.0 for kernel in kernels) / 1e6,
        "busy_s": busy,
        "copy_s": covered(work) - busy,
        "idle_s": max(0.0, elapsed - covered(work)),
        "communication_kernels": len(collectives),
        "communication_s": sum(kernel.dur or 0.0 for kernel in collectives) / 1e6,
        "exposed_communication_s": busy - covered(k for k in kernels if not is_collective(k)),
    }
