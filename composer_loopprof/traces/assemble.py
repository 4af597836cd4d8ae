"""Joining torch's export and our marks into one trace that holds exactly a cycle's steps."""

from bisect import bisect_right
from collections.abc import Iterator
from statistics import median

from msgspec import structs

from ..phases import OVERLAPPING_KINDS
from .nesting import SIDE_TRACK_STRIDE, nest
from .pending import ANCHOR, MODULE_ANCHOR, Mark, PendingTrace
from .repairs import STEP, repair
from .trace_file import DEVICE_WORK, Event, Trace, launch_finder, metadata, raw

# The only name under which torch-tb-profiler counts data wait.
DATA_WAIT = "enumerate(DataLoader)#loopprof.__next__"
# The header's key for the type of each module, by name. The model's own name is empty, unlike its spans'.
MODULES, MODEL = "loopprofModules", "(model)"
# The header's key for the job's libraries, which tell whose code a Python frame is.
LIBRARIES = "loopprofLibraries"
_DAY_NS = 86_400 * 10**9
_ON_DEVICE = DEVICE_WORK | {"gpu_user_annotation", "cuda_sync"}

Interval = tuple[float, float]
Placed = tuple[Mark, float, float]


def assemble(job: PendingTrace, export: Trace | None) -> tuple[Trace, list[Placed]]:
    """The finished trace, and each mark with its start and end on that trace's clock."""
    trace = export or Trace({"schemaVersion": 1}, [metadata("process_name", job.pid, 0, name="python")])
    # torch counts from up to three months back, where a double no longer holds nanoseconds.
    trace.rebase(job.marks[0].start // _DAY_NS * _DAY_NS)
    placed = _place(job.marks, trace)
    _name_modules(job, trace)
    steps = [(start, end) for mark, start, end in placed if mark.kind == "step"]
    pauses = [(start, end) for mark, start, end in placed if mark.kind == "pass"]
    windows = [piece for step in steps for piece in _without(step, pauses)]
    for event in trace.events:
        event.name = _no_step(event.name)
    trace.events = [*_events_of(job, placed, pauses), *_within(trace.events, windows)]
    repair(trace)
    nest(trace.events)
    trace.header.pop("traceName", None)
    if job.libraries:
        trace.header[LIBRARIES] = job.libraries
    trace.header["loopprof"] = {
        key: value for key, value in structs.asdict(job.note).items() if key not in ("path", "digest")
    }
    return trace, placed


def _name_modules(job: PendingTrace, trace: Trace) -> None:
    """Gives the modules' spans their names, and drops those of modules that are no part of a model."""
    names = {f"{MODULE_ANCHOR}{module.id}": module.name or MODEL for module in job.modules}
    for event in trace.events:
        if event.name in names:
            event.name, event.cat, event.args = names[event.name], "module", raw({})
    trace.events = [event for event in trace.events if not event.name.startswith(MODULE_ANCHOR)]
    if job.modules:
        trace.header[MODULES] = {module.name: module.type for module in job.modules}


def _no_step(name: str) -> str:
    """A viewer would count a user's own span of this name as a step, or choke on it."""
    return f"({name})" if name.startswith(STEP) else name


def _place(marks: list[Mark], trace: Trace) -> list[Placed]:
    """Anchored marks take torch's own stamps; the others move by the anchors' median offset."""
    anchors = {event.name: event for event in trace.events if event.name.startswith(ANCHOR)}
    trace.events = [event for event in trace.events if event.name not in anchors]
    base = trace.base_ns
    pairs = [(mark, anchors.get(f"{ANCHOR}{mark.anchor}")) for mark in marks]
    offsets = [anchor.start - (mark.start - base) / 1000 for mark, anchor in pairs if anchor]
    offset = median(offsets) if offsets else 0.0

    def shifted(stamp: int) -> float:
        return round((stamp - base) / 1000 + offset, 3)

    return [
        (mark, anchor.start, anchor.end)
        if anchor
        else (mark, shifted(mark.start), shifted(mark.end or mark.start))
        for mark, anchor in pairs
    ]


def _without(span: Interval, pauses: list[Interval]) -> Iterator[Interval]:
    start, end = span
    for pause_start, pause_end in pauses:
        if start <= pause_start and pause_end <= end:
            yield start, pause_start
            start = pause_end
    yield start, end


def _events_of(job: PendingTrace, placed: list[Placed], pauses: list[Interval]) -> Iterator[Event]:
    pid = job.pid
    # What overlaps the phases would break their nesting, so each kind has a track of its own.
    overlapping = {mark.kind: mark.name for mark in job.marks if mark.kind in OVERLAPPING_KINDS}
    tracks = {kind: job.training_thread + n * SIDE_TRACK_STRIDE for n, kind in enumerate(overlapping, 100)}
    for kind, name in overlapping.items():
        yield metadata("thread_name", pid, tracks[kind], name=name)
    for thread, name in job.thread_names.items():
        yield metadata("thread_name", pid, thread, name=name)
    for mark, start, end in placed:
        tid = tracks.get(mark.kind) or mark.thread or job.training_thread
        if mark.kind == "counter":
            yield Event("C", mark.name, "counter", pid, tid, start, args=raw(mark.values))
        elif mark.kind == "instant":
            yield Event("i", mark.name, "marker", pid, tid, start, s="t")
        elif mark.kind != "event":
            # Another stream's pass inside a step is no part of it, so the step's spans stop there.
            splits = pauses if mark.kind != "pass" and not mark.thread else []
            for index, piece in enumerate(_without((start, end), splits)):
                for event in _spans_of(mark, is_continued=index > 0):
                    event.pid, event.tid = pid, tid
                    event.move(*piece)
                    yield event


def _spans_of(mark: Mark, is_continued: bool) -> Iterator[Event]:
    if mark.kind == "step" and is_continued:
        yield Event("X", f"step {mark.step}, continued", "step")
    elif mark.kind == "step":
        yield Event("X", f"{STEP}{mark.step}", "user_annotation")
    elif mark.kind == "pass":
        yield Event("X", f"{mark.name} (not traced)", "pass")
    else:
        details = {"step": mark.step, "phase": mark.phase, "categories": ",".join(mark.categories)}
        yield Event(
            "X", _no_step(mark.name), mark.kind, args=raw({k: v for k, v in details.items() if v != ""})
        )
        if mark.kind == "phase" and mark.name == "data":
            yield Event("X", DATA_WAIT, "cpu_op")


def _within(events: list[Event], windows: list[Interval]) -> Iterator[Event]:
    """What began in a window. Device work goes with its launch, however late it ran."""
    starts = [start for start, _ in windows]

    def inside(time: float) -> bool:
        index = bisect_right(starts, time) - 1
        return index >= 0 and time <= windows[index][1]

    outside = [event for event in events if event.ph in ("X", "s") and not inside(event.start)]
    dropped_launch_of = launch_finder(outside)
    dropped_annotations = {event.ids().external for event in outside if event.cat == "user_annotation"} - {
        None
    }
    flows = {(event.cat, event.id) for event in events if event.ph == "s" and inside(event.start)}
    for event in events:
        if event.ph == "M":
            event.ts, keep = 0.0, event.pid != "Spans"
        elif event.cat in _ON_DEVICE:
            is_foreign = dropped_launch_of(event) or event.ids().external in dropped_annotations
            keep = not is_foreign and event.end >= starts[0]
        elif event.ph == "f":
            keep = (event.cat, event.id) in flows and (event.cat != "fwdbwd" or inside(event.start))
        elif event.cat == "python_function":
            keep = inside(event.start) or inside(event.end) or event.start < starts[0] < event.end
        else:
            keep = inside(event.start)
        if keep:
            yield event
