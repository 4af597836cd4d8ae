"""What a trace says, in brief: operators and kernels by phase, and how busy the GPU was."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..store.assemble import DATA_WAIT
from ..store.nesting import tracks, with_ancestors
from ..store.repairs import STEP
from ..store.trace_file import DEVICE_WORK, LAUNCHES, Event, Trace

_HOST_WORK = LAUNCHES | {"cpu_op"}
_LOOP = frozenset({"phase", "callback", "marker"})

Interval = tuple[float, float]
# The phase, then the callbacks and markers inside it.
Place = tuple[str, ...]


def digest(trace: Trace) -> dict[str, Any]:
    spans = [event for event in trace.events if event.ph == "X"]
    steps = [e for e in spans if e.name.startswith(STEP) and e.cat in ("user_annotation", "cpu_op")]
    loop = Loop(spans, steps)
    kernels = [event for event in spans if event.cat == "kernel"]
    launched = {event.ids().correlation: event.start for event in spans if event.cat in LAUNCHES}
    kernel_times = (
        (loop.place_at(launched.get(kernel.ids().correlation)), kernel.name, kernel.dur or 0.0)
        for kernel in kernels
    )
    operator_times = ((loop.place_at(event.start), event.name, own) for event, own in _self_times(spans))
    return {
        "steps": len(steps),
        "has_all_rows": True,
        "places": [{"place": place, "self_s": time / 1e6} for place, time in loop.times.items()],
        "operators": _totals(operator_times),
        "kernels": _totals(kernel_times),
        "gpu": _gpu(spans, kernels, steps) if kernels else None,
    }


class Loop:
    """Where the training thread was at each moment. Other threads' work, backward above all, goes by it."""

    def __init__(self, spans: list[Event], steps: list[Event]) -> None:
        thread = (steps[0].pid, steps[0].tid) if steps else None
        ours = [event for event in spans if event.cat in _LOOP and (event.pid, event.tid) == thread]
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

    def place_at(self, time: float | None) -> Place:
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


def _totals(times: Iterable[tuple[Place, str, float]]) -> list[dict[str, Any]]:
    totals: dict[Place, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0, 0.0]))
    for place, name, microseconds in times:
        total = totals[place][name]
        total[0] += 1
        total[1] += microseconds
    return [
        {"place": place, "name": name, "count": count, "self_s": microseconds / 1e6}
        for place, by_name in totals.items()
        for name, (count, microseconds) in by_name.items()
    ]


def _covered(intervals: Iterable[Interval]) -> float:
    """The seconds in which at least one of the intervals runs."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6


def _gpu(spans: list[Event], kernels: list[Event], steps: list[Event]) -> dict[str, Any]:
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
