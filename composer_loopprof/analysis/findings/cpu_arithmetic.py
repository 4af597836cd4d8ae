"""A model that runs on a CPU, with arithmetic that a setting would make much faster."""

import re
from collections.abc import Iterator

import numpy as np

from ...text import duration
from ...traces.flops import FORMULAS
from ...traces.node import Node
from ...traces.queries import Row, query
from ...traces.tree import Tree
from ..report import Fix
from ..streams import Stream
from .base import Claim, Context, Finding, SampledLine
from .code import LEAST_SAMPLES
from .gpu.unfused import optimizer_advice
from .places import samples_in

# Some time in the optimizer is normal, and fusing it changes the rounding.
OPTIMIZER_SHARE = 0.2
# A fused Adam passes over its tensors once, and took 10% to 30% of the time on an x86 core.
_FUSING_SAVES = 0.75
_UNFUSED_ADAM = re.compile(r"_(single|multi)_tensor_adamw?")
# Without instructions for a half type, torch's convolutions took 4 times as long, and its products over 10.
_FLOAT32_SAVES = {"convolution": 0.75, "product": 0.9}
_HALF_TYPES = {"c10::BFloat16": "bfloat16", "c10::Half": "float16"}
_FLOAT32 = {
    "composer": 'Set precision="fp32".',
    "lightning": 'Set precision="32-true".',
    "transformers": "Set bf16=False and fp16=False, and load the model in float32.",
}


def _is_on_cpu(stream: Stream) -> bool:
    return not stream.record.header.machine.get("gpu") and stream.device is None


def unfused_optimizer_on_cpu(context: Context) -> Iterator[Finding]:
    """Finds an Adam that runs several operators for each weight. The samples show which version runs."""
    for cost in context.costs("phase"):
        stream = cost.stream
        if not _is_on_cpu(stream) or not context.matters(cost.total_s, OPTIMIZER_SHARE):
            continue
        samples, stacks = samples_in(cost).in_rows(stream.is_usual), stream.record.stacks
        unfused = [
            stack
            for stack in samples.blames
            if any(one.package == "torch" and _UNFUSED_ADAM.fullmatch(one.function) for one in stacks[stack])
        ]
        inside = samples[np.isin(samples.entries["stack"], unfused)]
        if len(inside) < LEAST_SAMPLES:
            continue
        if context.matters(seconds := cost.total_s * inside.seconds / samples.seconds, OPTIMIZER_SHARE):
            evidence = (
                f"In {stream.name}, the optimizer runs several operators for each weight, which take "
                f"{duration(seconds / stream.step_count)} a step"
            )
            line = inside.lines()[0]
            advice, fix = optimizer_advice(None, stream.trainer)  # both classes run the same functions
            yield Finding(
                "unfused_optimizer",
                "The optimizer is not fused",
                "optimizer",
                Claim(stream, seconds, cost, saves=_FUSING_SAVES, least_s=context.least_s()),
                evidence,
                advice,
                fix=fix,
                sampled=SampledLine(line, line.seconds / inside.seconds) if line.is_users else None,
            )


class HalfArithmetic(Row):
    dtype: str
    name: str
    module: str
    seconds: float


@query(HalfArithmetic)
def half_arithmetic_on_cpu(tree: Tree) -> Iterator[HalfArithmetic]:
    """Lists the outermost products and convolutions in a half type, in a trace without kernels."""
    for call in () if tree.device.kernels else tree.calls:
        if (dtype := _half_type(call)) and sum(bool(_half_type(one)) for one in call.operators()) == 1:
            yield HalfArithmetic(dtype, call.name, call.module, call.seconds)


def _half_type(call: Node) -> str | None:
    return _HALF_TYPES.get(next(iter(call.dtypes), "")) if call.name in FORMULAS else None


def half_type_on_cpu(context: Context) -> Iterator[Finding]:
    """Finds arithmetic in a half type for which this CPU has no instructions."""
    for stream in filter(_is_on_cpu, context.streams):
        digest, header = context.digests[stream.name], stream.record.header
        lacking = header.machine.get("cpu_lacks", ())
        rows = [row for row in digest.rows(half_arithmetic_on_cpu) or [] if row.dtype in lacking]
        if not (traced_s := sum(row.seconds for row in rows)) or not digest.steps_s:
            continue
        ours_s = sum(one.self_s for one in digest.places if one.place[0] == "profiler")
        share = traced_s / max(traced_s, digest.steps_s - ours_s)
        seconds = share * stream.in_steps_s(stream.without_profiler)
        saved_s = sum(
            r.seconds * _FLOAT32_SAVES["convolution" if "conv" in r.name else "product"] for r in rows
        )
        if not context.matters(seconds * saved_s / traced_s):
            continue
        largest = max(rows, key=lambda row: row.seconds)
        evidence = (
            f"In {stream.name}, products and convolutions run in {largest.dtype}, for which this CPU has no "
            f"instructions. They take {duration(seconds / stream.step_count)} a step"
        )
        change = _FLOAT32.get(header.host, "Remove torch.autocast, and keep the model in float32.")
        yield Finding(
            "full_precision",
            f"This CPU is slow in {largest.dtype}",
            largest.name,
            Claim(stream, seconds, share=share, saves=saved_s / traced_s, least_s=context.least_s()),
            evidence,
            f"{change} That changes the rounding, and needs more memory.",
            fix=Fix(id="precision", value="fp32"),
            module=largest.module or None,
        )
