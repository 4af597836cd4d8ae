"""One rank's collectives, in the order in which every rank must call them."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator

from msgspec import Struct

from .intervals import Intervals
from .node import Node
from .repairs import STEP
from .tree import Tree

_GLOO = "gloo:"
# Of one trace, so that its digest stays small.
MOST_CALLS = 5000
# A call's index among the series' phases, its seconds, and those of them in which the rank computed nothing
# and was in no earlier collective.
CALL = struct.Struct("<3d")
# These pair two ranks up, so their order says nothing about the others'.
_POINT_TO_POINT = re.compile(r"(\w+:)?(send|recv)")


class Series(Struct, array_like=True):
    """The calls of one collective in one step and process group."""

    step: str
    group: str
    name: str
    phases: list[str]
    # A CALL for each. They are packed because a report holds those of all ranks at once.
    calls: bytes

    def add(self, phase: str, seconds: float, exposed_s: float) -> None:
        if phase not in self.phases:
            self.phases.append(phase)
        self.calls += CALL.pack(self.phases.index(phase), seconds, exposed_s)


def collectives_in(tree: Tree) -> list[Series]:
    """Lists NCCL's kernels and gloo's spans on the CPU. One launched before the trace is left out."""
    gloo = [e for e in tree.spans if e.name.startswith(_GLOO) and e.cat in ("user_annotation", "cpu_op")]
    found = [*named_kernels(tree), *((span, span, span.name) for span in gloo)]
    if not found:
        return []
    on_host = (call for call in tree.calls if call.name.startswith("aten::"))
    computing = tree.device.computing if tree.device.kernels else Intervals.of(on_host)
    exposed_s, reached = {}, float("-inf")
    for event in sorted((event for _, event, _ in found), key=lambda event: event.start):
        start, reached = max(event.start, reached), max(event.end, reached)
        exposed_s[event] = max(0.0, reached - start - computing.between(start, reached)) / 1e6

    steps = sorted(tree.steps, key=lambda step: step.start)
    starts = [step.start for step in steps]
    series: dict[tuple[str, str, str], Series] = {}
    found.sort(key=lambda one: (one[0].start, one[1].start))
    for position, (launch, event, name) in enumerate(found):
        index = bisect_right(starts, launch.start) - 1
        step = steps[index].name.removeprefix(STEP) if index >= 0 else ""
        if position == MOST_CALLS:  # a step's calls are of use only if they are all there
            return [one for one in series.values() if one.step != step]
        if not _POINT_TO_POINT.match(name):
            key = (step, str(event.arguments().get("Process Group Name", "")), name)
            of_key = series.setdefault(key, Series(*key, [], b""))
            of_key.add(event.place[0], event.seconds, exposed_s[event])
    return list(series.values())


def named_kernels(tree: Tree) -> Iterator[tuple[Node, Node, str]]:
    """Yields each collective's launch, kernel and name. Newer kernels all have one name."""
    for kernel in tree.device.collectives:
        if not (call := kernel.launch):
            continue
        around = tree.during(call.thread, call.start, call.end).around()
        annotations = (span.name for span in around if span.name.startswith("nccl:"))
        name = next(annotations, kernel.arguments().get("Collective name"))
        yield call, kernel, str(name or re.split("[<(]", kernel.name.removeprefix("void "))[0])
