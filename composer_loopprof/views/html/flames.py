"""Flame graphs, as trees of frames."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from ...analysis.report import StreamReport
from ...analysis.streams import Stream
from ...phases import PHASES
from ...store.schema import NATIVE
from ...text import counted
from ...traces.digest import Digest
from ..device_first import is_on_device

# A narrower frame of Python cannot be seen, and would only make the page larger.
_LEAST_SHARE = 0.001


@dataclass
class Frame:
    name: str
    kind: str
    phase: str = ""
    value: float = 0.0  # seconds, those of the children included
    children: list["Frame"] = field(default_factory=list)

    def child(self, name: str, kind: str) -> "Frame":
        found = next((frame for frame in self.children if (frame.name, frame.kind) == (name, kind)), None)
        if found is None:
            found = Frame(name, kind, name if kind == "phase" else self.phase)
            self.children.append(found)
        return found


def run_flame(name: str, stream: StreamReport) -> Frame:
    """Builds the flame graph of all steps, from a stream's part of the report."""
    root = Frame(name, "stream", value=stream["wall_s"])
    for name, totals in stream["phases"].items():
        root.child(name, "phase").value = totals["total_s"]
    for row in stream["callbacks"]:
        if row["total_s"]:
            phase = root.child(row["phase"], "phase")
            phase.child(f"{row['name']} at {row['event']}", "callback").value += row["total_s"]
    for row in [] if is_on_device(stream) else stream["between_events"]:  # these have only host times
        root.child("other", "phase").child(row["name"], "gap").value += row["total_s"]
    if is_on_device(stream):
        root.value = sum(phase.value for phase in root.children)
    return root


def python_flame(stream: Stream) -> Frame | None:
    """Builds the flame graph of a stream's stack samples, by phase. None if it has none."""
    entries, record = stream.samples.entries, stream.record
    if not len(entries):
        return None
    seconds: defaultdict[tuple[int, bool, int], float] = defaultdict(float)
    for phase, in_worker, stack, value in entries[["phase", "in_worker", "stack", "seconds"]].tolist():
        seconds[phase, in_worker, stack] += value
    root = Frame(stream.name, "stream")
    for (phase, in_worker, stack), value in seconds.items():
        path = [root, root.child(PHASES[phase], "phase")]
        if in_worker:
            path.append(path[-1].child("loader workers", "workers"))
        for call in record.stacks[stack]:
            place = f" ({PurePath(call.file).name}:{call.line})" if call.line else ""
            kind = "native" if call.file == NATIVE else "library" if call.package else "user code"
            path.append(path[-1].child(f"{call.function}{place}", kind))
        for frame in path:
            frame.value += value
    _prune(root, _LEAST_SHARE * root.value)
    return root


def _prune(frame: Frame, least_s: float) -> None:
    frame.children = [child for child in frame.children if child.value >= least_s]
    for child in frame.children:
        _prune(child, least_s)


def cycle_flame(name: str, digest: Digest) -> Frame:
    root = Frame(name, "stream")
    steps = root.child(counted(digest.steps, "step"), "step")

    def path_to(place: Sequence[str]) -> list[Frame]:
        path = [root, steps]
        for depth, part in enumerate(filter(None, place)):
            path.append(path[-1].child(part, "callback or marker" if depth else "phase"))
        return path

    for time in digest.places:
        for frame in path_to(time.place):
            frame.value += time.self_s
    for work in digest.operators:
        path_to(work.place)[-1].child(work.name, "operator").value += work.self_s
    _make_room(root)
    return root


def _make_room(frame: Frame) -> None:
    """Widens each frame to hold its children, since operators on several threads can add up to more."""
    for child in frame.children:
        _make_room(child)
    frame.value = max(frame.value, sum(child.value for child in frame.children))
