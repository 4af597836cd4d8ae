"""One rank's collectives, in the order in which every rank must call them."""

import re
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator

from msgspec import Struct

from .callers import Callers
from .device_work import DeviceWork
from .intervals import Intervals
from .repairs import STEP
from .trace_file import Event

GLOO = "gloo:"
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


def collectives_in(
    spans: list[Event],
    others: list[Event],
    steps: list[Event],
    work: DeviceWork,
    callers: Callers,
    phase_of: Callable[[Event], str],
) -> list[Series]:
    """Lists NCCL's kernels and gloo's spans on the CPU. One launched before the trace is left out.

    `others` are the spans that are no plain operators.
    """
    gloo = [e for e in others if e.name.startswith(GLOO) and e.cat in ("user_annotation", "cpu_op")]
    found = [*named_kernels(work, callers), *((span, span, span.name) for span in gloo)]
    if not found:
        return []
    on_host = (span for span in spans if span.name.startswith("aten::"))
    computing = work.computing if work.kernels else Intervals.of(on_host)
    exposed_s, reached = {}, float("-inf")
    for event in sorted((event for _, event, _ in found), key=lambda event: event.start):
        start, reached = max(event.start, reached), max(event.end, reached)
        exposed_s[id(event)] = max(0.0, reached - start - computing.between(start, reached)) / 1e6

    steps = sorted(steps, key=lambda step: step.start)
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
            of_key.add(phase_of(event), (event.dur or 0.0) / 1e6, exposed_s[id(event)])
    return list(series.values())


def named_kernels(work: DeviceWork, callers: Callers) -> Iterator[tuple[Event, Event, str]]:
    """Yields each collective's launch, kernel and name. Newer kernels all have one name."""
    for kernel in work.collectives:
        if not (call := work.launch_of(kernel)):
            continue
        annotations = (span.name for span in callers.around(call) if span.name.startswith("nccl:"))
        name = next(annotations, kernel.arguments().get("Collective name"))
        yield call, kernel, str(name or re.split("[<(]", kernel.name.removeprefix("void "))[0])
