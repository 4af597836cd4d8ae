"""Operators that pass over the GPU's memory many times, where one kernel would pass over it once."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from ....text import module_name
from ...report import Fix
from ...roofline import usual_s
from ..base import LEAST_SHARE, Context, Finding, SampledLine
from ..places import samples_in
from ..prediction import predict_faster_gpu
from .kernels import CHANGES_ROUNDING, BusyGpu, busy_gpus, largest, seconds_of

# Every eager model has some chains, and compiling has its price.
CHAINS_SHARE = 0.1

_COMPILE = {
    "composer": "pass compile_config={} to the Trainer",
    "lightning": "trainer.fit(torch.compile(model))",
    "transformers": "set torch_compile=True in the TrainingArguments",
    "fastai": "learn.model = torch.compile(learn.model)",
}
# By the operators that a module calls.
_BUILT_INS = {
    ("aten::tanh", "aten::pow"): 'nn.GELU(approximate="tanh")',
    ("aten::erf",): "nn.GELU",
    ("aten::pow", "aten::mean", "aten::sub"): "nn.LayerNorm",
    ("aten::pow", "aten::mean", "aten::rsqrt"): "nn.RMSNorm",
}
# The share of its passes over memory that a fused update keeps. AdamW makes 7 in place of 20.
_LEFT_WHEN_FUSED = {"AdamW": 0.35, "Adam": 0.4, "SGD": 0.6}
_LEFT_WHEN_COMPILED = 0.5


def unfused_attention(context: Context) -> Iterator[Finding]:
    """Finds attention whose scores go through memory: it is written out, or runs in torch's math kernel."""
    for gpu in busy_gpus(context):
        rows = [row for row in gpu.rows if row.attention]
        products = {row: row.flops for row in gpu.rows if row.flops}
        if not rows or not products:
            continue
        # The math kernel converts to float, so the model's other products tell the type that would run.
        others = {row: flops for row, flops in products.items() if not row.attention}
        precision = largest(others or products, lambda row: row.precision).replace("tf32", "float")
        fused_s = seconds_of(row for row in rows if row.flops)
        if gpu.card and precision:
            fused_s = usual_s("attention", gpu.card, precision, sum(row.flops for row in rows), 0.0)
        savings = {row: row.seconds * max(0.0, 1 - fused_s / seconds_of(rows)) for row in rows}
        is_math = largest(savings, lambda row: row.attention) == "math"
        how = "falls back to the math kernel" if is_math else "is written out as separate operators"
        yield from gpu.finding(
            "unfused_attention",
            "Attention is not fused",
            savings,
            f"attention{gpu.inside(savings)} {how}. Making and reading its scores takes",
            f"{_attention_advice(is_math)} That changes the rounding a little, and needs less memory.",
            spared_launches=sum(row.kernels for row in rows if not row.flops),
            subject="math kernel" if is_math else "written out",
            fix=Fix(id="attention", value="fused"),
        )


def _attention_advice(is_math: bool) -> str:
    if is_math:
        return (
            "Allow the fused kernels, and give them inputs of four dimensions, with a head size that is a "
            "multiple of 8. Under torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch says "
            "what is in the way."
        )
    return (
        "Call F.scaled_dot_product_attention(q, k, v), with is_causal=True or attn_mask for a mask. Load a "
        'Transformers model with attn_implementation="sdpa", and call nn.MultiheadAttention with '
        "need_weights=False."
    )


def unfused_operators(context: Context) -> Iterator[Finding]:
    """Finds chains of memory-bound operators, which torch.compile or a built-in would fuse."""
    for gpu in busy_gpus(context):
        if not (savings := {row: row.fusable_s for row in gpu.rows if row.fusable_s}):
            continue
        place = gpu.place(savings)
        advice = f"Compile the model: {gpu.in_trainer(_COMPILE, 'model = torch.compile(model)')}."
        called = {row.name for row in gpu.rows if row.module == place.module and row.stage == "forward"}
        built_in = next((text for names, text in _BUILT_INS.items() if called.issuperset(names)), None)
        if place.module and built_in:
            advice += f" Or, for a part of the gain, use {built_in} for {module_name(place.module)}."
        inside = gpu.inside(savings)
        yield from gpu.finding(
            "unfused_operators",
            "Chains of operators are not fused",
            savings,
            f"chains of memory-bound operators{inside and f', above all{inside},'} take",
            f"{advice} {CHANGES_ROUNDING}",
            least_share=CHAINS_SHARE,
            spared_launches=sum(row.kernels * row.fusable_s / row.seconds for row in savings),
            subject=place.module or place.name,
            fix=Fix(id="compile", value="default"),
        )


def unfused_optimizer(context: Context) -> Iterator[Finding]:
    """Finds an update that runs several operators over each weight. Either side may be the one that pays."""
    title = "The optimizer is not fused"
    for gpu in busy_gpus(context):
        traced = gpu.traced
        updates = [row for row in gpu.rows if row.stage == "optimizer" and row.module]
        fused = {row.module for row in updates if "fused" in row.name or not row.name.startswith("aten::")}
        rows = [row for row in updates if row.module not in fused and not row.flops]
        if (operators := len({row.name for row in rows})) < 2:
            continue
        savings = {
            row: row.seconds * (1 - _LEFT_WHEN_FUSED.get(row.module, _LEFT_WHEN_COMPILED)) for row in rows
        }
        place, launches = structs.replace(gpu.place(savings), name=""), sum(row.kernels for row in rows)
        name, spared = place.module, launches * (1 - 1 / operators)
        advice, fix = optimizer_advice(name, traced.stream.trainer if traced.stream else "")
        what = f"{name} runs {operators} operators over the weights"
        prediction = predict_faster_gpu(traced, sum(savings.values()), spared)
        gain_s = prediction.gain_s * traced.digest.steps if prediction else 0.0
        if gain_s > 2 * sum(savings.values()) and traced.matters(gain_s, LEAST_SHARE):
            evidence = (
                f"{what}, in {launches / traced.digest.steps:,.0f} launches a step. They keep the GPU "
                f"waiting for about {traced.amount(gain_s)}"
            )
            claim = traced.idle_claim(gain_s, LEAST_SHARE)
            found = [traced.finding("unfused_optimizer", title, claim, evidence, advice, place)]
        else:
            what += ", which take"
            found = [*gpu.finding("unfused_optimizer", title, savings, what, advice, spared_launches=spared)]
        yield from (replace(one, subject=name, fix=fix, sampled=_line_of_update(gpu)) for one in found)


def optimizer_advice(name: str | None, host: str) -> tuple[str, Fix | None]:
    """Says how to fuse an optimizer of this class, under a host. None stands for Adam or AdamW."""
    if name and name not in _LEFT_WHEN_FUSED:
        other = ", or use torch.optim.AdamW(..., fused=True)" * ("Adam" in name)
        return f"Compile its update with torch.compile(optimizer.step){other}. {CHANGES_ROUNDING}", None
    change = f"Use torch.optim.{name}(..., fused=True)" if name else "Give the optimizer fused=True"
    if host == "transformers" and name in ("AdamW", None):
        change = 'Set optim="adamw_torch_fused" in the TrainingArguments'
    elif host == "lightning":
        change += " in configure_optimizers"
    return f"{change}. {CHANGES_ROUNDING}", Fix(id="fused_optimizer", value=True)


def _line_of_update(gpu: BusyGpu) -> SampledLine | None:
    parts = gpu.traced.context.parts_of(gpu.traced.stream)
    phases = (part for part in parts if (part.kind, part.phase) == ("phase", "optimizer"))
    lines = (line for part in phases for line in samples_in(part).lines())
    return next((SampledLine(line) for line in lines if line.is_users), None)
