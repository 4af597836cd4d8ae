"""What the GPU did in a trace: its totals, and the detail that findings rest on."""

import re
from contextlib import suppress
from typing import TypedDict

import msgspec
from msgspec import Struct, field

from .callers import Callers, Source, largest
from .collectives import named_kernels
from .device_work import DeviceWork
from .idle import CAUSES, IdleTime
from .intervals import Intervals
from .trace_file import Event, Trace

# The products and convolutions of cuBLAS, cuDNN, CUTLASS and rocBLAS that use no tensor cores.
_FP32_PRODUCT = re.compile(r"sgemm|scudnn|f32f32_f32f32|grad\w*_engine\w*<float|^Cijk_\w{4}_\w{4}_S_?B_")
_LOWER_PRECISION = re.compile(r"tf32|half|fp16|bf16|bfloat", re.IGNORECASE)
# A shorter product is bound by its launch or by memory.
_LARGE_PRODUCT_US = 50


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
    """Older digests lack these two."""

    carried_over_s: float
    idle_causes: dict[str, float]


class GpuDetail(Struct):
    # Without what was launched before the trace began: the time in which the GPU worked, and in which it
    # only communicated.
    own_work_s: float
    own_exposed_communication_s: float
    launches: int
    # Pageable and blocking copies: their size, their time, and the part of it that no kernel hides.
    copied_bytes: int
    copying_s: float
    exposed_copying_s: float
    pageable_s: float
    to_host_s: float
    fp32_product_s: float
    # By idle cause, and for "copies", "communication" and "fp32".
    sources: dict[str, list[Source]]
    compute_capability: int | None
    # The most that torch had reserved, as a share of the device's memory.
    memory_share: float | None


class _Device(Struct, rename="camel"):
    id: int = 0
    compute_major: int | None = None
    total_global_mem: int = 0


class _Sizes(Struct):
    """The arguments of a copy, or of a memory event."""

    bytes: int = 0
    device_type: int = field(default=0, name="Device Type")
    reserved: int = field(default=0, name="Total Reserved")


def describe_gpu(
    trace: Trace, spans: list[Event], steps: list[Event], work: DeviceWork, callers: Callers
) -> tuple[GpuTotals, GpuDetail]:
    """Sums up a trace that has kernels. The window is its steps and its work, or else all of it."""
    if steps:
        window = Intervals.of([*steps, *work.all, *(span for span in spans if span.cat == "step")])
    else:
        window = Intervals([(min(span.start for span in spans), max(span.end for span in spans))])
    idle, busy = IdleTime(work, spans, window, steps), Intervals.of(work.kernels)
    totals: GpuTotals = {
        "kernels": len(work.kernels),
        "kernel_s": _summed_s(work.kernels),
        "busy_s": busy.seconds,
        "copy_s": max(0.0, work.working.seconds - busy.seconds),
        "idle_s": sum(idle.microseconds.values()) / 1e6,
        "communication_kernels": len(work.collectives),
        "communication_s": _summed_s(work.collectives),
        "exposed_communication_s": max(0.0, busy.seconds - work.computing.seconds),
        "carried_over_s": _summed_s([kernel for kernel in work.kernels if not work.launch_of(kernel)]),
        "idle_causes": {cause: time / 1e6 for cause, time in idle.microseconds.items()},
    }
    copies = [copy for copy, _ in work.blocking_copies]
    exposed = [(call, busy.outside(copy)) for copy, call in work.blocking_copies]
    products = _fp32_products(work)
    own = work.since_the_start()
    own_kernels = [event for event in own if event.cat == "kernel"]
    own_exposed_s = (work.computing | Intervals.of(own_kernels)).seconds - work.computing.seconds
    device = _device(trace, work)
    detail = GpuDetail(
        own_work_s=Intervals.of(own).seconds,
        own_exposed_communication_s=own_exposed_s,
        launches=len(work.launches),
        copied_bytes=sum(_sizes(copy).bytes for copy in copies),
        copying_s=_summed_s(copies),
        exposed_copying_s=(busy | Intervals.of(copies)).seconds - busy.seconds,
        pageable_s=_summed_s([copy for copy in copies if "Pageable" in copy.name]),
        to_host_s=_summed_s([copy for copy in copies if "DtoH" in copy.name]),
        fp32_product_s=Intervals.of(kernel for kernel, _ in products).seconds,
        sources={
            **idle.sources(callers),
            "copies": largest(callers.of_call(call, time) for call, time in exposed),
            "communication": largest(
                callers.of_collective(call, name, work.computing.outside(kernel))
                for call, kernel, name in named_kernels(work, callers)
            ),
            "fp32": largest(callers.of_call(call, kernel.dur or 0.0) for kernel, call in products),
        },
        compute_capability=device.compute_major,
        memory_share=_memory_share(trace, device),
    )
    return totals, detail


def _summed_s(events: list[Event]) -> float:
    return sum(event.dur or 0.0 for event in events) / 1e6


def _fp32_products(work: DeviceWork) -> list[tuple[Event, Event]]:
    large = [kernel for kernel in work.kernels if (kernel.dur or 0.0) >= _LARGE_PRODUCT_US]
    names = {kernel.name for kernel in large}
    fp32 = {name for name in names if _FP32_PRODUCT.search(name) and not _LOWER_PRECISION.search(name)}
    return [(kernel, call) for kernel in large if kernel.name in fp32 and (call := work.launch_of(kernel))]


def _sizes(event: Event) -> _Sizes:
    with suppress(msgspec.ValidationError):
        return msgspec.json.decode(event.args, type=_Sizes)
    return _Sizes()


def _device(trace: Trace, work: DeviceWork) -> _Device:
    with suppress(msgspec.ValidationError, IndexError):
        devices = msgspec.convert(trace.header.get("deviceProperties"), list[_Device])
        return next((device for device in devices if device.id == work.kernels[0].pid), devices[0])
    return _Device()


def _memory_share(trace: Trace, device: _Device) -> float | None:
    events = (_sizes(event) for event in trace.events if event.name == "[memory]")
    reserved = max((sizes.reserved for sizes in events if sizes.device_type), default=0)
    return reserved / device.total_global_mem if reserved and device.total_global_mem else None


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
    )
    if all("idle_causes" in gpu for gpu in gpus):
        total["carried_over_s"] = sum(gpu["carried_over_s"] for gpu in gpus)
        total["idle_causes"] = {cause: sum(gpu["idle_causes"][cause] for gpu in gpus) for cause in CAUSES}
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
        to_host_s=sum(one.to_host_s for one in details),
        fp32_product_s=sum(one.fp32_product_s for one in details),
        sources={
            kind: largest(source for one in details for source in one.sources.get(kind, ()))
            for kind in details[-1].sources
        },
        compute_capability=details[-1].compute_capability,
        memory_share=max((one.memory_share for one in details if one.memory_share), default=None),
    )
