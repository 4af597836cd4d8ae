"""Flame graphs, as trees of frames."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, groupby
from pathlib import PurePath

from ...analysis.report import CallRow, StreamReport
from ...analysis.streams import Stream
from ...phases import PHASES
from ...store import schema
from ...text import counted, without_numbers
from ...traces.device_work import is_collective
from ...traces.digest import Calls, Digest
from ...traces.kernel_names import short_name
from ...traces.model import is_outermost_operator
from ...traces.node import MODULE_FRAME, Node
from ...traces.tree import Tree
from ..device_first import is_on_device

# A narrower frame of Python cannot be seen, and would only make the page larger.
_LEAST_SHARE = 0.001

Modules = tuple[str, ...]


@dataclass
class Frame:
    name: str
    kind: str
    phase: str = ""
    # Its seconds. Work on several threads can make its children's add up to more.
    value: float = 0.0
    children: list["Frame"] = field(default_factory=list)
    source: str | None = None

    def child(self, name: str, kind: str) -> "Frame":
        found = next((frame for frame in self.children if frame.name == name and frame.kind == kind), None)
        if found is None:
            found = Frame(name, kind, name if kind == "phase" else self.phase)
            self.children.append(found)
        return found

    def path_to(self, place: Sequence[str]) -> list["Frame"]:
        """Gives itself, and the frames of a digest's place below it."""
        path = [self]
        for depth, part in enumerate(filter(None, place)):
            path.append(path[-1].child(part, "callback or marker" if depth else "phase"))
        return path


def run_flame(name: str, stream: StreamReport, other: list[CallRow]) -> Frame:
    """Builds the flame graph of all steps, from a stream's part of the report and the parts of `other`."""
    root = Frame(name, "stream", value=sum(totals["total_s"] for totals in stream["phases"].values()))
    for name, totals in stream["phases"].items():
        root.child(name, "phase").value = totals["total_s"]
    for row in stream["callbacks"]:
        if row["total_s"]:
            phase = root.child(row["phase"], "phase")
            phase.child(f"{row['name']} at {row['event']}", "callback").value += row["total_s"]
    for row in [] if is_on_device(stream) else other:  # these have only host times
        root.child("other", "phase").child(row["name"], "gap").value += row["total_s"]
    return root


def python_flame(stream: Stream) -> Frame | None:
    """Builds the flame graph of a stream's stack samples, by phase. None if it has none."""
    entries, record = stream.stacks.entries, stream.record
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
        for call in _telling(record.stacks[stack]):
            place = f" ({PurePath(call.file).name}:{call.line})" if call.line else ""
            kind = "native" if call.file == schema.NATIVE else "library" if call.package else "user code"
            path.append(path[-1].child(f"{call.function}{place}", kind))
            path[-1].source = record.sources.get((call.file, call.line))
        for frame in path:
            frame.value += value
    _prune(root, _LEAST_SHARE * root.value)
    return root


def _telling(stack: schema.Stack) -> Iterator[schema.Frame]:
    """Yields the user's frames, and of each stretch in one library only where it begins and ends."""
    started = dropwhile(lambda call: call.file.endswith(("<frozen runpy>", "runpy.py")), stack)
    for library, group in groupby(started, lambda call: call.file != schema.NATIVE and call.package):
        calls = list(group)
        yield from (calls[0], calls[-1]) if library and len(calls) > 2 else calls


def _prune(frame: Frame, least_s: float) -> None:
    frame.children = [child for child in frame.children if child.value >= least_s]
    for child in frame.children:
        _prune(child, least_s)


def operator_flame(name: str, digest: Digest, length_s: float) -> Frame:
    """Builds the flame graph of the host's work. `length_s` is that of a trace which marks no steps."""
    root = Frame(name, "stream")
    steps = root.child(counted(digest.steps, "step"), "step") if digest.steps else root
    for time in digest.places:
        for frame in steps.path_to(time.place):
            frame.value += time.self_s
    for work in digest.operators:
        steps.path_to(work.place)[-1].child(work.name, "operator").value += work.self_s
    root.value = steps.value or length_s
    return root


def kernel_flame(kernels: list[Calls]) -> Frame:
    """Builds the flame graph of the GPU's kernels, under the phases and operators that launched them."""
    root = Frame("all kernels", "stream")
    for work in kernels:
        path = root.path_to(work.place)
        _add(path, _call_frames(work.operator, work.name), work.self_s)
    return root


def module_flame(tree: Tree) -> Frame | None:
    """Builds the flame graph from module to operator to kernel. None if the trace names no module.

    Without kernels, it ends at the host's operators. Like layers share a frame.
    """
    seconds: defaultdict[tuple[str, Modules, str, str], float] = defaultdict(float)
    for node in tree.device.kernels or filter(is_outermost_operator, tree.calls):
        operator, modules = next(node.operators(), None), _modules_around(node, tree)
        kernel = node.name if tree.device.kernels else ""
        seconds[_phase(node, tree, bool(modules)), modules, operator.name if operator else "", kernel] += (
            node.seconds
        )
    if not any(modules for _, modules, _, _ in seconds):
        return None
    root = Frame("all kernels" if tree.device.kernels else "all operators", "stream")
    for (phase, modules, name, kernel), value in seconds.items():
        frames = [*((module, "module") for module in modules), *_call_frames(name, kernel)]
        if tree.device.launches and not (phase or modules or name):
            frames.insert(0, ("(launched before the trace, or by no operator)", "stream"))
        _add(root.path_to((phase,)), frames, value)
    return root


def _call_frames(operator: str, kernel: str) -> list[tuple[str, str]]:
    frames = (
        (operator, "operator"),
        (short_name(kernel), "collective" if is_collective(kernel) else "kernel"),
    )
    return [(name, kind) for name, kind in frames if name]


def _add(path: list[Frame], below: list[tuple[str, str]], seconds: float) -> None:
    """Adds seconds to a path of frames, and to those beneath it that have these names and kinds."""
    for name, kind in below:
        path.append(path[-1].child(name, kind))
    for frame in path:
        frame.value += seconds


def _phase(node: Node, tree: Tree, is_in_a_module: bool) -> str:
    """A trace that torch alone wrote has no phases, but tells those of the model."""
    if node.place[0] or not (node.launch or node.cat == "cpu_op"):
        return node.place[0]
    if node.scope.is_backward:
        return "backward"
    return "optimizer" if tree.is_update(node) else "forward" * is_in_a_module


def _modules_around(node: Node, tree: Tree) -> Modules:
    """Names a node's modules, the outermost first. torch's own spans tell only their classes."""
    if not tree.module_types:
        spans = (span.name for span in (node.scope.forward or node).around())
        names = [name.removeprefix(MODULE_FRAME) for name in spans if name.startswith(MODULE_FRAME)]
        return tuple(map(without_numbers, reversed(names)))
    parts = list(filter(None, node.module.split(".")))
    # The layers of a list have only their types to tell them apart.
    return tuple(
        f"* ({tree.module_types.get('.'.join(parts[: at + 1]), 'layer')})" if part.isdigit() else part
        for at, part in enumerate(parts)
    )
