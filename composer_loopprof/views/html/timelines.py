"""Timelines: rows of nested spans, from a trace or from the span tree of a slow step."""

import heapq
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from ...analysis.report import SlowStepRow
from ...analysis.streams import Stream
from ...phases import PHASES
from ...store.schema import LabelInfo
from ...traces.assemble import DATA_WAIT
from ...traces.digest import PhaseIndex, steps_in
from ...traces.nesting import tracks, with_ancestors
from ...traces.repairs import STEP
from ...traces.trace_file import DEVICE_WORK, Event, Trace

MAX_SPANS = 200_000
MAX_NAME_LENGTH = 300
_ACROSS_PHASES = frozenset({"step", "pass", "user_annotation", "gpu_user_annotation", "python_function"})

Drawing = dict[str, Any]
# A span's phase, from the span and from the phase of the one around it.
PhaseOf = Callable[[Event, str], str]


def trace_timeline(trace: Trace) -> Drawing:
    spans = [e for e in trace.events if e.ph == "X" and e.ts is not None and e.cat != "Trace"]
    steps = steps_in(spans)
    index = PhaseIndex(spans, steps)

    def phase_of(event: Event, _: str) -> str:
        return "" if event.cat in _ACROSS_PHASES else index.place_of(event)[0]

    titles = {(e.pid, e.tid): e.arguments().get("name") for e in trace.events if e.name == "thread_name"}
    for event in spans:
        if event.cat in DEVICE_WORK or event.cat == "gpu_user_annotation":
            titles[event.pid, event.tid] = f"GPU {event.pid}, stream {event.tid}"
    for step in steps:
        titles[step.pid, step.tid] = "training thread"
        step.name, step.cat = f"step {step.name.removeprefix(STEP)}", "step"
    # The data wait repeats the phase `data`, for another viewer's sake.
    return _timeline([event for event in spans if event.name != DATA_WAIT], titles, phase_of)


def slow_step_timeline(stream: Stream, slow: SlowStepRow) -> Drawing:
    """Draws one of the report's slowest steps."""
    namesakes = np.flatnonzero(stream.is_step & (stream.numbers == slow["step"]))
    # Each pass of an evaluator has a step of that number.
    row = namesakes[np.abs(stream.seconds[namesakes] - (slow["device_s"] or slow["seconds"])).argmin()]
    record, title = stream.record, "training thread"
    tree = next((tree.spans for tree in record.slow_steps if tree.row == stream.positions[row]), [])
    timed = [(record.labels[label], start, length) for label, start, length in tree]
    if not timed:  # it was hardly slower than the steps whose trees the record had by then
        title = "phases added up, as the record does not have this step's spans"
        timed = _end_to_end(stream.phases[row].tolist())
    on_device = _end_to_end(stream.paced[row].tolist()) if stream.is_paced_by_device else []
    names = {"step": f"step {slow['step']}", "pass": "another stream's pass"}
    spans, phases = [], {}
    for track, (label, start, length) in [*zip(repeat(1), on_device), *zip(repeat(0), timed)]:
        event = Event("X", names.get(label.kind, label.title), label.kind, 0, track)
        spans.append(event)
        event.place(round(start * 1e6, 3), round((start + length) * 1e6, 3))
        if label.kind != "marker" and not label.overlaps:  # these count in the phase around them
            phases[id(event)] = "" if label.kind in names else PHASES[label.phase]
    titles = {(0, 0): title, (0, 1): "GPU, phases added up"}
    return _timeline(spans, titles, lambda event, outer: phases.get(id(event), outer or "other"))


def _end_to_end(lengths: list[float]) -> list[tuple[LabelInfo, float, float]]:
    """Gives a span for each phase's seconds, one after the other."""
    return [
        (LabelInfo("phase", PHASES[at], "", at), sum(lengths[:at]), length)
        for at, length in enumerate(lengths)
        if length
    ]


def _timeline(spans: list[Event], titles: dict[Any, Any], phase_of: PhaseOf) -> Drawing:
    """Lays spans out in rows of (start, length, label), in microseconds. A label is (name, kind, phase)."""
    # Longest first, which keeps what is around each span, and puts the training thread on top.
    kept = heapq.nlargest(MAX_SPANS, spans, key=lambda event: (event.cat == "step", event.dur or 0.0))
    origin = min((event.start for event in kept), default=0.0)
    captions: dict[tuple[str, str, str], int] = {}
    shown = []
    for thread, track in tracks(kept).items():
        rows: list[list[tuple[float, float, int]]] = []
        phases: list[str] = []
        for event, ancestors in with_ancestors(track):
            depth = len(ancestors)
            phases[depth:] = [phase_of(event, phases[depth - 1] if depth else "")]
            caption = captions.setdefault(
                (event.name[:MAX_NAME_LENGTH], event.cat or "", phases[-1]), len(captions)
            )
            if depth == len(rows):
                rows.append([])
            rows[depth].append((round(event.start - origin, 3), event.dur or 0.0, caption))
        shown.append({"name": str(titles.get(thread) or f"thread {thread[1]}").strip(), "rows": rows})
    return {
        "length": max((event.end for event in kept), default=0.0) - origin,
        "labels": list(captions),
        "tracks": shown,
        "left_out": len(spans) - len(kept),
    }
