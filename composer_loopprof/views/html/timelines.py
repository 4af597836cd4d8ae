"""Timelines: rows of nested spans, from a trace or from what the record has of a step."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from pathlib import PurePath
from typing import Any

from ...analysis.report import HotLine
from ...analysis.streams import Stream
from ...phases import PHASES
from ...store.schema import LabelInfo
from ...traces.device_work import DeviceWork
from ...traces.intervals import Intervals
from ...traces.kernel_names import short_name
from ...traces.nesting import nest, tracks, with_ancestors
from ...traces.repairs import STEP
from ...traces.trace_file import DEVICE_WORK, Event, Thread
from ...traces.tree import Tree
from .gaps import Gap, longest_gaps

MAX_SPANS = 200_000
MAX_NAME_LENGTH = 5_000
_ACROSS_PHASES = frozenset({"step", "pass", "user_annotation", "python_function"})
# These lie on a GPU's streams, and are no work of its.
_ON_STREAMS = frozenset({"gpu_user_annotation", "cuda_sync"})
_IN_ONE_ROW = frozenset({"kernel", "collective", "copy", "line"})
_VISIBLE_SHARE = 0.002

Drawing = dict[str, Any]
# A span of a step, with its start and its length in seconds.
Timed = tuple[LabelInfo, float, float]
# A span's phase, from the span and from the phase of the one around it.
PhaseOf = Callable[[Event, str], str]


def trace_timeline(tree: Tree) -> Drawing:
    """Draws the GPU's streams, the training thread, the other threads, and the GPU's annotations.

    It renames and trims the tree's nodes, so no query can follow it.
    """
    gaps = longest_gaps(tree)
    # The data wait repeats the phase `data`, for another viewer's sake.
    spans = [span for span in tree.spans if span.cat not in ("Trace", "data_wait")]
    phases = {id(e): e.place[0] for e in spans if e.cat not in _ACROSS_PHASES and e.cat not in _ON_STREAMS}
    # In a trace that torch alone wrote, each step begins inside Python frames that end before it does.
    on_host: list[Event] = [e for e in spans if e.cat not in DEVICE_WORK and e.cat not in _ON_STREAMS]
    nest(on_host)
    names = tree.thread_names | {e.thread: e.arguments()["name"] for e in on_host if e.ph == "M"}
    full_names = _name_kernels(tree.device)
    titles = _gpu_streams(tree.device)
    for step in tree.steps:
        titles[step.pid, step.tid] = "training thread"
        step.name, step.cat = f"step {step.name.removeprefix(STEP)}", "step"
    for pid, tid in tracks(on_host):
        titles.setdefault((pid, tid), str(names.get((pid, tid)) or f"thread {tid}").strip())
    for event in (event for event in spans if event.cat in _ON_STREAMS):
        title = f"annotations of {_stream_name(event.thread)}"
        event.cat, event.tid = "gpu_annotation", title
        titles[event.pid, title] = title
    return _timeline(spans, titles, lambda event, _: phases.get(id(event), ""), full_names, gaps)


def _name_kernels(work: DeviceWork) -> dict[int, str]:
    """Names each kernel by its operator and its short name. Gives the full names, by `id`."""
    full_names, shortened = {id(kernel): kernel.name for kernel in work.kernels}, cache(short_name)
    for kernel in work.kernels:
        operator = next(kernel.operators(), None)
        kernel.name = " · ".join(filter(None, (operator.name if operator else None, shortened(kernel.name))))
    return full_names


def _stream_name(stream: Thread) -> str:
    return f"GPU {stream[0]}, stream {str(stream[1]).removeprefix('stream ')}"  # as torch had it in 2021


def _gpu_streams(work: DeviceWork) -> dict[Thread, str]:
    """Names the streams, the busiest first, and gives collectives and copies kinds of their own."""
    for event in work.all:
        event.cat = "kernel" if event.cat == "kernel" else "copy"
    for event in work.collectives:
        event.cat = "collective"
    busy_s = {stream: Intervals.of(events).seconds for stream, events in tracks(work.all).items()}
    return {stream: _stream_name(stream) for stream in sorted(busy_s, key=lambda one: -busy_s[one])}


def step_timeline(stream: Stream, row: int, lines: list[HotLine]) -> Drawing:
    """Draws a step or a stretch between steps, with the lines that the stack samples found in it."""
    record, title, lengths = stream.record, "training thread", stream.host.phases[row].tolist()
    tree = next((tree.spans for tree in record.slow_steps if tree.row == stream.positions[row]), [])
    timed = [(record.labels[label], start, length) for label, start, length in tree]
    if timed:
        timed += _outside_phases(timed, sum(lengths))
    else:  # the record keeps only those of the slowest steps so far
        title = "phases added up, as the record does not have this step's spans"
        timed = _end_to_end(lengths)
    on_device = _end_to_end(stream.times.phases[row].tolist()) if stream.is_on_device else []
    names = {"step": f"step {stream.numbers[row]}", "pass": "another stream's pass"}
    spans, phases = [], {}
    for track, own in enumerate((timed, on_device, list(_under_their_phases(lines, lengths)))):
        for label, start, length in own:
            event = Event("X", names.get(label.kind, label.title), label.kind, 0, track)
            spans.append(event)
            event.move(round(start * 1e6, 3), round((start + length) * 1e6, 3))
            if label.kind != "marker" and not label.overlaps:  # these count in the phase around them
                phases[id(event)] = "" if label.kind in names else PHASES[label.phase]
    titles: dict[Thread, str] = {(0, 1): "GPU, phases added up", (0, 0): title}
    titles[0, 2] = "lines, estimated from stack samples and added up by phase"
    return _timeline(spans, titles, lambda event, outer: phases.get(id(event), outer or "other"))


def _outside_phases(timed: list[Timed], whole_s: float) -> list[Timed]:
    """Gives spans for the phase `other`, which is the time that a step's spans leave."""
    inside = Intervals((start, start + length) for label, start, length in timed if label.kind != "step")
    other = LabelInfo("phase", "other", "", PHASES.index("other"))
    gaps = inside.gaps(0, max(start + length for _, start, length in timed))
    return [(other, start, end - start) for start, end in gaps if end - start > _VISIBLE_SHARE * whole_s]


def _under_their_phases(lines: list[HotLine], lengths: list[float]) -> Iterator[Timed]:
    """A sample does not tell its moment, so each phase's lines begin where the phases before it end."""
    ends = [0.0, *accumulate(lengths)]
    for line in lines:
        phase = PHASES.index(line["phase"])
        name = f"{PurePath(line['file']).name}:{line['line']} in {line['function']}"
        yield LabelInfo("line", name, "", phase), ends[phase], line["seconds"]
        ends[phase] += line["seconds"]


def _end_to_end(lengths: list[float]) -> list[Timed]:
    """Gives a span for each phase's seconds, one after the other."""
    return [
        (LabelInfo("phase", PHASES[at], "", at), sum(lengths[:at]), length)
        for at, length in enumerate(lengths)
        if length
    ]


def _timeline(
    spans: Sequence[Event],
    titles: Mapping[Thread, str],
    phase_of: PhaseOf,
    full_names: Mapping[int, str] = {},
    gaps: Mapping[str, Gap] = {},
) -> Drawing:
    """Lays spans out in rows of (start, length, label), in microseconds.

    A label is (name, kind, phase), and a kernel's has its full name too. Tracks are in the order of `titles`.
    """
    # Longest first, which keeps what is around each span.
    kept = heapq.nlargest(MAX_SPANS, spans, key=lambda event: (event.cat == "step", event.dur or 0.0))
    origin = min((event.start for event in kept), default=0.0)
    captions: dict[tuple[str, ...], int] = {}
    shown, by_thread = [], tracks(kept)
    for thread in filter(by_thread.__contains__, titles):
        rows: list[list[tuple[float, float, int]]] = []
        phases: list[str] = []
        for event, depth in _with_depths(by_thread[thread]):
            phases[depth:] = [phase_of(event, phases[depth - 1] if depth else "")]
            label = (event.name[:MAX_NAME_LENGTH], event.cat or "", phases[-1])
            full_name = (full_names[id(event)][:MAX_NAME_LENGTH],) if id(event) in full_names else ()
            caption = captions.setdefault(label + full_name, len(captions))
            if depth == len(rows):
                rows.append([])
            rows[depth].append((round(event.start - origin, 3), event.dur or 0.0, caption))
        shown.append({"name": titles[thread], "rows": rows})
    return {
        "length": max((event.end for event in kept), default=0.0) - origin,
        "labels": list(captions),
        "tracks": shown,
        "left_out": len(spans) - len(kept),
        "gaps": {kind: (start - origin, end - start, words) for kind, ((start, end), words) in gaps.items()},
    }


def _with_depths(track: list[Event]) -> Iterator[tuple[Event, int]]:
    """Gives each span's row. Spans that do not nest, as on a GPU's stream, share one unless they coincide."""
    if track[0].cat not in _IN_ONE_ROW:
        yield from ((event, len(ancestors)) for event, ancestors in with_ancestors(track))
        return
    ends: list[float] = []
    for event in track:
        depth = next((at for at, end in enumerate(ends) if end <= event.end), len(ends))
        ends[depth : depth + 1] = [event.end]
        yield event, depth
