"""What the GPU did in a trace: its totals, and the detail that findings rest on."""

from contextlib import suppress
from typing import TypedDict

import msgspec
from msgspec import Struct

from .call_sites import CallSite, largest, of_call
from .collectives import named_kernels
from .device_work import is_pageable
from .idle import CAUSES, IdleTime
from .intervals import Intervals
from .kernel_classes import CLASSES, seconds_by_class
from .node import Node
from .tree import Tree


class _Totals(TypedDict):
    kernels: int
    kernel_s: float
    busy_s: float
    copy_s: float
    idle_s: float
    communication_kernels: int
    communication_s: float
    exposed_communication_s: float


class GpuTotals(_Totals, total=False):
    """A report lacks these where they were not measured."""

    carried_over_s: float
    idle_causes: dict[str, float]
    kernel_classes: dict[str, float]


class GpuDetail(Struct):
    # Without what was launched before the trace began: the time in which the GPU worked, and in which it
    # only communicated.
    own_work_s: float
    own_exposed_communication_s: float
    launches: int = 0
    # Pageable and blocking copies: their size, their time, and the part of it that no kernel hides.
    copied_bytes: int = 0
    copying_s: float = 0.0
    exposed_copying_s: float = 0.0
    pageable_s: float = 0.0
    maybe_pageable_s: float = 0.0  # ROCm's traces do not say
    to_host_s: float = 0.0
    # By idle cause, and for "copies" and "communication".
    sources: dict[str, list[CallSite]] = {}
    device_name: str | None = None
    compute_capability: int | None = None
    memory_bytes: int = 0


class _Device(Struct, rename="camel"):
    id: int = 0
    name: str | None = None
    compute_major: int | None = None
    total_global_mem: int = 0


class _Sizes(Struct):
    """The arguments of a copy."""

    bytes: int = 0


def describe_gpu(tree: Tree) -> tuple[GpuTotals, GpuDetail]:
    """Sums up a trace that has kernels. The window is its steps and its work, or else all of it."""
    spans, steps, work = tree.spans, tree.steps, tree.device
    if steps:
        window = Intervals.of([*steps, *work.all, *(span for span in spans if span.cat == "step")])
    else:
        window = Intervals([(min(span.start for span in spans), max(span.end for span in spans))])
    idle, busy = IdleTime(tree, window), Intervals.of(work.kernels)
    totals: GpuTotals = {
        "kernels": len(work.kernels),
        "kernel_s": _summed_s(work.kernels),
        "busy_s": busy.seconds,
        "copy_s": max(0.0, work.working.seconds - busy.seconds),
        "idle_s": sum(idle.microseconds.values()) / 1e6,
        "communication_kernels": len(work.collectives),
        "communication_s": _summed_s(work.collectives),
        "exposed_communication_s": max(0.0, busy.seconds - work.computing.seconds),
        "carried_over_s": _summed_s([kernel for kernel in work.kernels if not kernel.launch]),
        "idle_causes": {cause: time / 1e6 for cause, time in idle.microseconds.items()},
        "kernel_classes": seconds_by_class(tree),
    }
    copies = [copy for copy, _ in work.blocking_copies]
    exposed = [(call, busy.outside(copy)) for copy, call in work.blocking_copies]
    own = work.since_the_start()
    own_kernels = [event for event in own if event.cat == "kernel"]
    own_exposed_s = (work.computing | Intervals.of(own_kernels)).seconds - work.computing.seconds
    device = _device(tree)
    detail = GpuDetail(
        own_work_s=Intervals.of(own).seconds,
        own_exposed_communication_s=own_exposed_s,
        launches=len(work.launches),
        copied_bytes=sum(_sizes(copy).bytes for copy in copies),
        copying_s=_summed_s(copies),
        exposed_copying_s=(busy | Intervals.of(copies)).seconds - busy.seconds,
        pageable_s=_summed_s([copy for copy in copies if is_pageable(copy)]),
        maybe_pageable_s=_summed_s([copy for copy in copies if is_pageable(copy) is None]),
        to_host_s=_summed_s([copy for copy in copies if "DtoH" in copy.name]),
        sources={
            **idle.sources(),
            "copies": largest(of_call(tree, call, time) for call, time in exposed),
            "communication": largest(
                of_call(tree, call, work.computing.outside(kernel), name)
                for call, kernel, name in named_kernels(tree)
            ),
        },
        device_name=device.name,
        compute_capability=device.compute_major,
        memory_bytes=device.total_global_mem,
    )
    return totals, detail


def _summed_s(events: list[Node]) -> float:
    return sum(event.dur for event in events) / 1e6


def _sizes(event: Node) -> _Sizes:
    with suppress(msgspec.ValidationError):
        return msgspec.json.decode(event.args, type=_Sizes)
    return _Sizes()


def _device(tree: Tree) -> _Device:
    with suppress(msgspec.ValidationError, IndexError):
        devices = msgspec.convert(tree.header.get("deviceProperties"), list[_Device])
        return next((device for device in devices if device.id == tree.device.kernels[0].pid), devices[0])
    return _Device()


def add_totals(gpus: list[GpuTotals]) -> GpuTotals:
    # Each key is named, so that a ratio or a maximum that joins them is not summed by mistake.
    total = GpuTotals(
        kernels=sum(gpu["kernels"] for gpu in gpus),
        kernel_s=sum(gpu["kernel_s"] for gpu in gpus),
        busy_s=sum(gpu["busy_s"] for gpu in gpus),
        copy_s=sum(gpu["copy_s"] for gpu in gpus),
        idle_s=sum(gpu["idle_s"] for gpu in gpus),
        communication_kernels=sum(gpu["communication_kernels"] for gpu in gpus),
        communication_s=sum(gpu["communication_s"] for gpu in gpus),
        exposed_communication_s=sum(gpu["exposed_communication_s"] for gpu in gpus),
        carried_over_s=sum(gpu["carried_over_s"] for gpu in gpus),
        idle_causes={cause: sum(gpu["idle_causes"][cause] for gpu in gpus) for cause in CAUSES},
    )
    if all("kernel_classes" in gpu for gpu in gpus):
        total["kernel_classes"] = {kind: sum(gpu["kernel_classes"][kind] for gpu in gpus) for kind in CLASSES}
    return total


def add_details(details: list[GpuDetail]) -> GpuDetail:
    return GpuDetail(
        own_work_s=sum(one.own_work_s for one in details),
        own_exposed_communication_s=sum(one.own_exposed_communication_s for one in details),
        launches=sum(one.launches for one in details),
        copied_bytes=sum(one.copied_bytes for one in details),
        copying_s=sum(one.copying_s for one in details),
        exposed_copying_s=sum(one.exposed_copying_s for one in details),
        pageable_s=sum(one.pageable_s for one in details),
        maybe_pageable_s=sum(one.maybe_pageable_s for one in details),
        to_host_s=sum(one.to_host_s for one in details),
        sources={
            kind: largest(source for one in details for source in one.sources.get(kind, ()))
            for kind in details[-1].sources
        },
        device_name=details[-1].device_name,
        compute_capability=details[-1].compute_capability,
        memory_bytes=details[-1].memory_bytes,
    )
