"""What a trace says, in brief: operators and kernels by phase, and how busy the GPU was."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct, structs

from .allocations import StepMemory, step_memory
from .collectives import Series, collectives_in
from .flops import FORMULAS
from .gpu import GpuDetail, GpuTotals, add_details, add_totals, describe_gpu
from .idle import LOADER
from .intervals import Intervals
from .kernel_names import main_module, main_operator
from .model import ModelWork, add_models, describe_model
from .node import Node
from .places import Place
from .queries import QUERIES, Query, R
from .trace_file import UNTIMED
from .tree import Tree

# Raise it when a digest gains a field or a figure changes, so that older runs are digested again.
VERSION = 3
_LOST_SHARE = 0.02


class Calls(Struct, omit_defaults=True):
    """The calls of one operator or kernel in one place."""

    place: Place
    name: str
    count: int
    self_s: float
    # Of a kernel, what launched most of its time, where the trace tells.
    operator: str = ""
    module: str = ""


class PlaceTime(Struct):
    place: Place
    self_s: float


class Digest(Struct):
    """What one or more traces say. Run folders hold digests, so a new field needs a default."""

    version: int = VERSION
    steps: int = 0
    places: list[PlaceTime] = []
    operators: list[Calls] = []
    kernels: list[Calls] = []
    # Both are there if the trace has kernels.
    gpu: GpuTotals | None = None
    gpu_detail: GpuDetail | None = None
    # False in a run of the first release whose traces are gone.
    has_idle_causes: bool = True
    # Those that were launched, and that the trace lacks or has no time for.
    lost_kernels: int = 0
    # Whether the GPU's records stop before the host's. What they lack is an estimate, in `lost_kernels`.
    is_cut_short: bool = False
    # Those of one trace. They are matched between ranks, not added up.
    collectives: list[Series] = []
    # What the steps took, and their wait for a DataLoader, with the name that torch gives that wait.
    steps_s: float = 0.0
    data_s: float = 0.0
    loader: str = ""
    # In a trace without steps, the time from the first of those waits to the trace's end.
    loop_s: float = 0.0
    model: ModelWork | None = None
    # Each trace's StepMemory packed, since most ranks' are never looked at.
    packed_memory: list[bytes] = []
    # The rows of each registered query, by its name.
    queries: dict[str, list[Any]] = {}

    def rows(self, query: Query[R]) -> list[R] | None:
        """Gives a query's rows, added up over all traces. It is None unless the query has run on each."""
        if query.name not in self.queries:
            return None
        return query.add_up(msgspec.convert(row, query.row) for row in self.queries[query.name])

    def memory(self) -> list[StepMemory]:
        """Gives the fullest step of each trace that has allocations."""
        return list(map(StepMemory.unpack, self.packed_memory))

    @property
    def measured_gpu(self) -> GpuTotals | None:
        """The GPU's totals for a report, which leaves out what was not measured."""
        if self.has_idle_causes or not self.gpu:
            return self.gpu
        measured = self.gpu.copy()
        del measured["idle_causes"], measured["carried_over_s"]
        return measured

    @property
    def lacks_many_kernels(self) -> bool:
        return self.lost_kernels > _LOST_SHARE * (self.gpu["kernels"] if self.gpu else 0)

    @property
    def is_mostly_start_up(self) -> bool:
        """Whether it has no steps, and the GPU spends most of it waiting for long CUDA calls."""
        if self.steps or not self.gpu or not self.gpu_detail:
            return False
        in_calls_s = sum(source.seconds for source in self.gpu_detail.sources.get("other", ()))
        return 2 * in_calls_s > self.gpu["idle_s"] + self.gpu["busy_s"] + self.gpu["copy_s"]

    @classmethod
    def merge(cls, digests: list["Digest"]) -> "Digest":
        """Adds up the digests of several cycles."""
        gpus = [one.gpu for one in digests if one.gpu]
        details = [one.gpu_detail for one in digests if one.gpu_detail]
        return cls(
            steps=sum(one.steps for one in digests),
            places=[place for one in digests for place in one.places],
            operators=add_up(row for one in digests for row in one.operators),
            kernels=add_up(row for one in digests for row in one.kernels),
            gpu=add_totals(gpus) if gpus else None,
            gpu_detail=add_details(details) if details else None,
            has_idle_causes=all(one.has_idle_causes for one in digests),
            lost_kernels=sum(one.lost_kernels for one in digests),
            is_cut_short=any(one.is_cut_short for one in digests),
            steps_s=sum(one.steps_s for one in digests),
            loop_s=sum(one.loop_s for one in digests),
            data_s=sum(one.data_s for one in digests),
            model=add_models([one.model for one in digests if one.model]),
            loader=digests[-1].loader if digests else "",
            packed_memory=[packed for one in digests for packed in one.packed_memory],
            queries={
                name: [row for one in digests for row in one.queries[name]]
                for name in QUERIES
                if digests and all(name in one.queries for one in digests)
            },
        )


def add_up(rows: Iterable[Calls]) -> list[Calls]:
    """Gives one row for each place and name, with the operator and the module of its largest part."""
    parts: defaultdict[tuple[Place, str], list[Calls]] = defaultdict(list)
    for row in rows:
        parts[row.place, row.name].append(row)
    return [
        structs.replace(
            max(alike, key=lambda row: row.self_s),
            count=sum(row.count for row in alike),
            self_s=sum(row.self_s for row in alike),
        )
        for alike in parts.values()
    ]


def host_digest(tree: Tree) -> Digest:
    """Sums up only a trace's steps, places and operators, which is much quicker."""
    places = [PlaceTime(place, time / 1e6) for place, time in tree.places.microseconds.items()]
    return Digest(steps=len(tree.steps), places=places, operators=_own_times(tree.calls))


def digest(tree: Tree) -> Digest:
    """Sums up a trace."""
    gpu, detail = describe_gpu(tree) if tree.device.kernels else (None, None)
    of_the_loop = tree.steps or tree.device.launches or tree.calls
    training = tree.threads[of_the_loop[0].thread] if of_the_loop else []
    loads = [span for span in training if span.name.startswith(LOADER)]
    after_the_cut = _launches_after_a_cut(tree)
    # One wait alone may be the loader's start.
    is_bare_loop = not tree.steps and len(loads) > 1
    return structs.replace(
        host_digest(tree),
        kernels=_kernel_times(tree.device.kernels),
        gpu=gpu,
        gpu_detail=detail,
        lost_kernels=max(tree.device.lost_kernels(), tree.header.get(UNTIMED, 0)) + after_the_cut,
        is_cut_short=after_the_cut > 0,
        collectives=collectives_in(tree),
        steps_s=Intervals.of(tree.steps).seconds,
        loop_s=(max(span.end for span in tree.spans) - loads[0].start) / 1e6 if is_bare_loop else 0.0,
        data_s=Intervals.of(loads).seconds,
        model=describe_model(tree),
        loader=loads[0].name if loads else "",
        packed_memory=[memory.pack()] if (memory := step_memory(tree)) else [],
        queries={name: msgspec.to_builtins(query.add_up(query.run(tree))) for name, query in QUERIES.items()},
    )


def _launches_after_a_cut(tree: Tree) -> int:
    """Counts the operators that would have launched kernels after the last launch in the trace.

    When its buffers are full, CUPTI stops recording launches and kernels alike, and operators go on. A loader
    or an optimizer may use the same operators on the CPU, so only a product or a backward pass proves a cut.
    """
    last = max((call.ts for call in tree.device.calls if "Launch" in call.name), default=math.inf)
    callers = [call.caller for call in tree.device.calls if "Launch" in call.name and call.caller]
    names, launchers = (
        {one.name for one in callers},
        {around for one in callers for around in one.operators()},
    )
    on_the_host = {call.name for call in tree.calls if call.ts <= last and call not in launchers}
    late = [call for call in tree.calls if call.ts > last and call.name in names]
    proofs = (call for call in late if call.name in FORMULAS or call.scope.is_backward)
    return len(late) if any(call.name not in on_the_host for call in proofs) else 0


def _kernel_times(kernels: list[Node]) -> list[Calls]:
    groups: defaultdict[tuple[Place, str], list[Node]] = defaultdict(list)
    for kernel in kernels:
        groups[kernel.place, kernel.name].append(kernel)
    return [
        Calls(*key, len(alike), sum(one.dur for one in alike) / 1e6, main_operator(alike), main_module(alike))
        for key, alike in groups.items()
    ]


def _own_times(calls: list[Node]) -> list[Calls]:
    """Adds up calls by place and name, each without the calls inside it."""
    inside: defaultdict[Node | None, float] = defaultdict(float)
    for call in calls:
        inside[call.caller] += call.dur
    times: defaultdict[tuple[Place, str], list[float]] = defaultdict(list)
    for call in calls:
        own = call.dur - inside.pop(call, 0.0)
        times[call.place, call.name].append(own if own > 0 else 0.0)
    return [Calls(*key, len(own), sum(own) / 1e6) for key, own in times.items()]
