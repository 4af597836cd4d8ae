"""Timelines: rows of nested spans, from a trace or from what the record has of a step."""

import heapq
from collections.abc import Callable
from itertools import repeat
from typing import Any

from ...analysis.streams import Stream
from ...phases import PHASES
from ...store.schema import LabelInfo
from ...traces.assemble import DATA_WAIT
from ...traces.device_work import DeviceWork
from ...traces.digest import PhaseIndex, steps_in
from ...traces.intervals import Intervals
from ...traces.nesting import tracks, with_ancestors
from ...traces.repairs import STEP
from ...traces.trace_file import Event, Trace

MAX_SPANS = 200_000
MAX_NAME_LENGTH = 5_000
_ACROSS_PHASES = frozenset({"step", "pass", "user_annotation", "python_function"})
# These lie on a GPU's streams, and are no work of its.
_ON_STREAMS = frozenset({"gpu_user_annotation", "cuda_sync"})

Drawing = dict[str, Any]
Thread = tuple[Any, Any]
# A span's phase, from the span and from the phase of the one around it.
PhaseOf = Callable[[Event, str], str]


def trace_timeline(trace: Trace) -> Drawing:
    """Draws a trace: the GPU's streams, the training thread, the other threads, and the GPU's annotations."""
    # The data wait repeats the phase `data`, for another viewer's sake.
    spans = [e for e in trace.events if e.ph == "X" and e.ts is not None and e.cat != "Trace"]
    spans = [event for event in spans if event.name != DATA_WAIT]
    steps = steps_in(spans)
    index = PhaseIndex(spans, steps)
    phases = {id(e): index.place_of(e)[0] for e in spans if e.cat not in _ACROSS_PHASES | _ON_STREAMS}
    titles = _gpu_streams(DeviceWork(spans))
    for step in steps:
        titles[step.pid, step.tid] = "training thread"
        step.name, step.cat = f"step {step.name.removeprefix(STEP)}", "step"
    names = {(e.pid, e.tid): e.arguments().get("name") for e in trace.events if e.name == "thread_name"}
    for pid, tid in tracks(event for event in spans if event.cat not in _ON_STREAMS):
        titles.setdefault((pid, tid), str(names.get((pid, tid)) or f"thread {tid}").strip())
    for event in (event for event in spans if event.cat in _ON_STREAMS):
        title = f"annotations of GPU {event.pid}, stream {event.tid}"
        event.cat, event.tid = "gpu_annotation", title
        titles[event.pid, title] = title
    return _timeline(spans, titles, lambda event, _: phases.get(id(event), ""))


def _gpu_streams(work: DeviceWork) -> dict[Thread, str]:
    """Names the streams, the busiest first, and gives collectives and copies kinds of their own."""
    for event in work.all:
        event.cat = "kernel" if event.cat == "kernel" else "copy"
    for event in work.collectives:
        event.cat = "collective"
    busy_s = {stream: Intervals.of(events).seconds for stream, events in tracks(work.all).items()}
    return {
        (pid, tid): f"GPU {pid}, stream {tid}" for pid, tid in sorted(busy_s, key=lambda one: -busy_s[one])
    }


def step_timeline(stream: Stream, row: int) -> Drawing:
    """Draws a step, or a stretch between steps."""
    record, title = stream.record, "training thread"
    tree = next((tree.spans for tree in record.slow_steps if tree.row == stream.positions[row]), [])
    timed = [(record.labels[label], start, length) for label, start, length in tree]
    if not timed:  # the record keeps only those of the slowest steps so far
        title = "phases added up, as the record does not have this step's spans"
        timed = _end_to_end(stream.phases[row].tolist())
    on_device = _end_to_end(stream.paced[row].tolist()) if stream.is_paced_by_device else []
    names = {"step": f"step {stream.numbers[row]}", "pass": "another stream's pass"}
    spans, phases = [], {}
    for track, (label, start, length) in [*zip(repeat(1), on_device), *zip(repeat(0), timed)]:
        event = Event("X", names.get(label.kind, label.title), label.kind, 0, track)
        spans.append(event)
        event.place(round(start * 1e6, 3), round((start + length) * 1e6, 3))
        if label.kind != "marker" and not label.overlaps:  # these count in the phase around them
            phases[id(event)] = "" if label.kind in names else PHASES[label.phase]
    titles = {(0, 1): "GPU, phases added up", (0, 0): title}
    return _timeline(spans, titles, lambda event, outer: phases.get(id(event), outer or "other"))


def _end_to_end(lengths: list[float]) -> list[tuple[LabelInfo, float, float]]:
    """Gives a span for each phase's seconds, one after the other."""
    return [
        (LabelInfo("phase", PHASES[at], "", at), sum(lengths[:at]), length)
        for at, length in enumerate(lengths)
        if length
    ]


def _timeline(spans: list[Event], titles: dict[Thread, str], phase_of: PhaseOf) -> Drawing:
    """Lays spans out in rows of (start, length, label), in microseconds. A label is (name, kind, phase).

    The tracks are in the order of `titles`.
    """
    # Longest first, which keeps what is around each span.
    kept = heapq.nlargest(MAX_SPANS, spans, key=lambda event: (event.cat == "step", event.dur or 0.0))
    origin = min((event.start for event in kept), default=0.0)
    captions: dict[tuple[str, str, str], int] = {}
    shown, by_thread = [], tracks(kept)
    for thread in filter(by_thread.__contains__, titles):
        rows: list[list[tuple[float, float, int]]] = []
        phases: list[str] = []
        for event, ancestors in with_ancestors(by_thread[thread]):
            depth = len(ancestors)
            phases[depth:] = [phase_of(event, phases[depth - 1] if depth else "")]
            caption = captions.setdefault(
                (event.name[:MAX_NAME_LENGTH], event.cat or "", phases[-1]), len(captions)
            )
            if depth == len(rows):
                rows.append([])
            rows[depth].append((round(event.start - origin, 3), event.dur or 0.0, caption))
        shown.append({"name": titles[thread], "rows": rows})
    return {
        "length": max((event.end for event in kept), default=0.0) - origin,
        "labels": list(captions),
        "tracks": shown,
        "left_out": len(spans) - len(kept),
    }
