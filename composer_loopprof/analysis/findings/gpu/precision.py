"""Arithmetic in a wider type than the job is likely to need."""

from collections.abc import Iterator

from ....traces.gpu_calls import PRODUCTS
from ....traces.operator_calls import OperatorCalls
from ...report import Fix
from ..base import Context, Finding
from .kernels import AMPERE, VOLTA, BusyGpu, Savings, busy_gpus, largest
from .traced import described

# A smaller gain is not worth a change of the loss.
PRECISION_SHARE = 0.1
# How much faster a product becomes in a narrower type, where the trace does not tell its work.
_SPEEDUPS = {"double": 2, "float": 3, "tf32": 1.5}

# How each host turns on bf16, and fp16.
_BF16 = {
    "composer": 'precision="amp_bf16"',
    "lightning": 'precision="bf16-mixed"',
    "transformers": "bf16=True",
    "fastai": "learn.to_bf16()",
}
_FP16 = {
    "composer": 'precision="amp_fp16"',
    "lightning": 'precision="16-mixed"',
    "transformers": "fp16=True",
    "fastai": "learn.to_fp16()",
}
_CHECK_THE_LOSS = "That changes the rounding, so check the loss."


def full_precision(context: Context) -> Iterator[Finding]:
    """Finds float64, and products in fp32 or TF32 on a card whose tensor cores take 16 bits."""
    for gpu in busy_gpus(context):
        yield from list(_float64(gpu)) or _float32(gpu)


def _float64(gpu: BusyGpu) -> Iterator[Finding]:
    savings = {
        row: _saved_s(row, gpu, "float") if row.kind in PRODUCTS else row.seconds / 2
        for row in gpu.rows
        if row.precision == "double"
    }
    if savings:
        yield from gpu.finding(
            "full_precision",
            "The model computes in float64",
            savings,
            f"operators in float64, above all {described(gpu.place(savings))}, take",
            f"Call model.float(), and .float() on what comes from NumPy. {_CHECK_THE_LOSS}",
            least_share=PRECISION_SHARE,
            fix=Fix(id="precision", value="fp32"),
        )


def _float32(gpu: BusyGpu) -> Iterator[Finding]:
    rows = [row for row in gpu.rows if row.stage != "optimizer" and row.precision in ("float", "tf32")]
    products = {row: _saved_s(row, gpu, "half") for row in rows if row.kind in PRODUCTS}
    if gpu.capability < VOLTA or not products:
        return
    savings = products.copy()
    # After a convolution the activations stay in 16 bits. Among linear layers, casts cost as much.
    if largest(products, lambda row: row.kind) == "convolution":
        savings |= {row: row.seconds / 2 for row in rows if row.kind == "elementwise"}
    is_tf32, place = largest(products, gpu.precision) == "tf32", gpu.place(products)
    how = "in TF32, at half the rate of bf16" if is_tf32 else "in fp32"
    yield from gpu.finding(
        "full_precision",
        "Products run in TF32" if is_tf32 else "Tensor cores are unused",
        savings,
        f"products and convolutions, above all {described(place)}, run {how}. Work in 32 bits takes",
        f"{_advice(gpu, products, is_tf32)} {_CHECK_THE_LOSS}",
        least_share=PRECISION_SHARE,
        place=place,
        fix=Fix(id="precision", value="fp16" if gpu.capability < AMPERE else "bf16"),
    )


def _saved_s(row: OperatorCalls, gpu: BusyGpu, precision: str) -> float:
    """A product gains what its limits gain, so one that is slow for another reason stays slow."""
    if not (gpu.card and row.flops):
        return row.seconds * (1 - 1 / _SPEEDUPS[row.precision])
    return row.seconds * max(0.0, 1 - gpu.usual_s(row, precision, size=0.5) / gpu.usual_s(row))


def _advice(gpu: BusyGpu, products: Savings, is_tf32: bool) -> str:
    if sum(row.flops for row in gpu.rows if row.precision == "half") > sum(row.flops for row in products):
        return "The rest of the model uses 16 bits: run this part under torch.autocast too, without .float()."
    if gpu.capability < AMPERE:
        autocast = 'torch.autocast("cuda") and a GradScaler'
        return f"This GPU is fast only in fp16: use {gpu.in_trainer(_FP16, autocast)}."
    autocast = 'torch.autocast("cuda", torch.bfloat16)'
    text = f"Use {gpu.in_trainer(_BF16, autocast)}"
    if is_tf32:
        return f"{text}."
    if largest(products, lambda row: row.kind) == "convolution":
        return f"{text}, or for a part of the gain allow TF32 with torch.backends.cudnn.allow_tf32 = True."
    return f'{text}, or for a part of the gain allow TF32 with torch.set_float32_matmul_precision("high").'
