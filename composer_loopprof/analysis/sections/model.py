"""Each module's time and FLOPs, and the rates of the operators that have a formula."""

from collections.abc import Iterator

from ...text import flops
from ...traces.digest import Digest
from ..report import ModuleRow, RateRow, Report, StreamReport, streams_in
from ..run import RunData
from ..tables import Column, Table
from .throughput import peak_flops

RATES_LISTED = 25
# FLOPs are lacking where products have no formula, and may be where kernels are of no known class. Either is
# worth a word above this share.
_UNCOUNTED_SHARE = 0.1


def add_modules(report: Report, data: RunData) -> None:
    for name, digest in data.digests.items():
        report["streams"][name].update(model_work(digest))


def model_work(digest: Digest) -> StreamReport:
    """Gives `modules` and `flop_count`, or those of them that were measured."""
    result: StreamReport = {}
    if (model := digest.model) is None:
        return result
    if model.modules and model.steps:
        result["modules"] = [
            ModuleRow(
                name=one.name,
                type=one.type,
                forward_s=max(0.0, one.forward_s) / model.steps,
                backward_s=max(0.0, one.backward_s) / model.steps,
                flops=one.flops / model.steps or None,
            )
            for one in model.modules
        ]
    if model.flops and model.operators_s:
        result["flop_count"] = {
            "uncounted_share": max(0.0, 1 - model.counted_s / model.operators_s),
            "rates": [
                RateRow(
                    name=one.name,
                    shapes=one.shapes,
                    count=one.count,
                    seconds=one.seconds,
                    flops_per_s=one.flops / one.seconds,
                )
                for one in model.rates[:RATES_LISTED]
            ],
        }
    return result


def rate_tables(report: Report) -> Iterator[Table]:
    for name, stream in streams_in(report):
        if not (count := stream.get("flop_count")):
            continue
        per_step = stream["throughput"]["flops_per_step"] if "throughput" in stream else None
        note = f"A step has {flops(per_step)}. " if per_step else ""
        note += (
            f"Operators with no formula for their FLOPs take {count['uncounted_share']:.0%} of operator time."
        )
        columns = [
            Column("operator (traced steps)", "name"),
            Column("inputs", "shapes"),
            Column("time", "seconds", "seconds"),
            Column("calls", "count", "count"),
            Column("rate", "flops_per_s", "flops_per_s"),
        ]
        line = {
            "name": "name",
            "event": "shapes",
            "count": "count",
            "total_s": "seconds",
            "value": "flops_per_s",
        }
        is_detail = "roofline" in stream and bool(stream["roofline"]["operators"])  # which has the rates too
        yield Table(
            "FLOP rates", name, columns, count["rates"], "seconds", {"operator_rate": line}, note, is_detail
        )


def unseen_flops(report: Report, data: RunData) -> Iterator[str]:
    counted = {name: stream for name, stream in report["streams"].items() if "flop_count" in stream}
    header = data.streams[0].record.header if counted else None
    if header is None or not header.machine.get("gpu"):  # MFU is asked of GPUs
        return
    if peak_flops(header) is None:
        yield f"MFU: the peak of {header.machine['gpu']} is not known. Set peak_flops, in FLOP/s."
    for name, stream in counted.items():
        model, gpu = data.digests[name].model, stream["gpu"]
        unknown = gpu.get("kernel_classes", {}).get("other", 0) / (gpu["kernel_s"] or 1) if gpu else 0
        products = (
            model.uncounted_products_s / (model.uncounted_products_s + model.counted_s or 1) if model else 0
        )
        if products > _UNCOUNTED_SHARE:
            yield (
                f"FLOPs: {products:.0%} of the time of products and attention in {name} has no formula, so "
                "MFU is too low. Custom and Triton kernels and CUDA graphs are not counted."
            )
        elif unknown > _UNCOUNTED_SHARE:
            yield (
                f"FLOPs: {unknown:.0%} of the kernel time in {name} is in kernels of no known class, such as "
                "custom ones, so MFU may be too low."
            )
