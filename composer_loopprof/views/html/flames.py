"""Flame graphs, as trees of frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...analysis.operators import Digest
from ...words import counted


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
            self.children.append(found := Frame(name, kind, name if kind == "phase" else self.phase))
        return found


def run_flame(name: str, stream: dict[str, Any]) -> Frame:
    """Of all steps, from a stream's part of the report. Only a trace knows of operators."""
    root = Frame(name, "stream", value=stream["wall_s"])
    for phase, row in stream["phases"].items():
        root.child(phase, "phase").value = row["total_s"]
    for row in stream["callbacks"]:
        if row["total_s"]:
            phase = root.child(row["phase"], "phase")
            phase.child(f"{row['name']} at {row['event']}", "callback").value += row["total_s"]
    for row in stream["between_events"]:
        root.child("other", "phase").child(row["name"], "gap").value += row["total_s"]
    return root


def cycle_flame(name: str, digest: Digest) -> Frame:
    root = Frame(name, "stream")
    steps = root.child(counted(digest["steps"], "step"), "step")

    def path_to(place: Sequence[str]) -> list[Frame]:
        path = [root, steps]
        for depth, part in enumerate(filter(None, place)):
            path.append(path[-1].child(part, "callback or marker" if depth else "phase"))
        return path

    for row in digest["places"]:
        for frame in path_to(row["place"]):
            frame.value += row["self_s"]
    for row in digest["operators"]:
        path_to(row["place"])[-1].child(row["name"], "operator").value += row["self_s"]
    _make_room(root)
    return root


def _make_room(frame: Frame) -> None:
    """Operators on several threads can add up to more than the time of the frame around them."""
    for child in frame.children:
        _make_room(child)
    frame.value = max(frame.value, sum(child.value for child in frame.children))
