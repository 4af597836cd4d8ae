"""Each module's time and FLOPs, and the rates of the operators that have a formula."""

from collections.abc import Iterator

from ...traces.digest import Digest
from ..report import ModuleRow, RateRow, Report, StreamReport
from ..run import RunData
from .throughput import peak_flops

RATES_LISTED = 25
# With more operator time that has no formula, the FLOPs may well lack real work.
_UNCOUNTED_SHARE = 0.8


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


def unseen_flops(report: Report, data: RunData) -> Iterator[str]:
    counted = {
        name: stream["flop_count"] for name, stream in report["streams"].items() if "flop_count" in stream
    }
    header = data.streams[0].record.header if counted else None
    if header is None or not header.machine.get("gpu"):  # MFU is asked of GPUs
        return
    if peak_flops(header) is None:
        yield f"MFU: the peak of {header.machine['gpu']} is not known. Set peak_flops, in FLOP/s."
    for name, count in counted.items():
        if count["uncounted_share"] > _UNCOUNTED_SHARE:
            yield (
                f"FLOPs: {count['uncounted_share']:.0%} of the kernel time in {name} has no formula, so MFU "
                "may be too low. Custom and Triton kernels and CUDA graphs are not counted."
            )
