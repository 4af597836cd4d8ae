"""The query on what each operator did on the GPU: its FLOPs, its bytes and its kernels' time."""

import re
from collections.abc import Iterator

from msgspec import structs

from ..text import without_numbers
from .fusions import attention_calls, fusable_calls
from .gpu_calls import PRODUCTS, GpuCall, gpu_calls
from .node import Node
from .queries import Row, query
from .tensors import Shape, bytes_moved
from .tree import Tree

_MOST_ROWS = 200
_MOST_INPUTS = 3
_PRECISIONS = {"c10::Half": "half", "c10::BFloat16": "half", "float": "float", "double": "double"}
# Neither shapes nor types tell whether a product of floats uses tensor cores, but its kernel's name does.
_FP32_KERNEL = re.compile(r"sgemm|scudnn|f32f32_f32f32|grad\w*_engine\w*<float|^Cijk_\w{4}_\w{4}_S_?B_")
_TENSOR_CORES = re.compile(r"[tx]f32|tensorop|nvjet|half|fp16|bf16|bfloat", re.IGNORECASE)
_TRANSPOSING_KERNEL = re.compile("nchwToNhwc|nhwcToNchw|batched_transpose")
# These compute much and have no formula, or may write far more than they read. They would look slow.
_UNKNOWN_WORK = re.compile(
    r"rnn|lstm|gru|linalg_(?!vector)|svd|solve|cholesky|fft|ctc|dist|^triton_tem|"
    r"::(index|_?upsample_\w+\dd(_aa)?|grid_sampler_\dd|im2col|repeat_interleave)$"
)
_UPDATE = re.compile(r"Optimizer\.step#(\w+)")


class OperatorCalls(Row, eq=False):
    """The calls of one operator in one place, with inputs of one shape. The floats are sums over the calls.

    Attributes:
        kind: The class of its kernels, as in `kernel_classes`.
        stage: forward, backward, recomputed, optimizer, or other for what is neither's, such as metrics.
        module: Its innermost module, with `*` for a layer's number. For an update, the optimizer's class.
        line: The user's innermost frame, if the trace has stacks.
        shapes: Of its first tensors, whose types are `dtypes`. The cheapest rows have lost both.
        precision: half, tf32, float or double. It is empty for other types, and if it is not known.
        attention: "written out" or "math" if it works on attention's scores outside a fused kernel.
        is_channels_first: Whether it is a convolution or a batch norm on images in torch's default layout.
        flops: 0 if it has no formula, or the trace no shapes.
        bytes: What it must read and write. 0 if its work is not known.
        fusable_s: The part of `seconds` that goes away if it is fused with its neighbours.
        transposing_s: The part in which a convolution only changes its tensors' layout.
    """

    name: str
    kind: str
    stage: str
    module: str = ""
    line: str = ""
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = ()
    precision: str = ""
    attention: str = ""
    is_channels_first: bool = False
    seconds: float = 0.0
    kernels: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    fusable_s: float = 0.0
    transposing_s: float = 0.0


@query(OperatorCalls)
def operator_calls(tree: Tree) -> Iterator[OperatorCalls]:
    """Gives the costliest rows whole. The next lose their shapes, and the rest their places too."""
    calls = gpu_calls(tree)
    attention = attention_calls(calls)
    fusable = fusable_calls(calls, attention)
    rows = [_row(call, call in attention, call in fusable) for call in calls]
    for dropped in ({"shapes": (), "dtypes": ()}, {"module": "", "line": ""}):
        rows = sorted(operator_calls.add_up(rows), key=lambda row: -row.seconds)
        yield from rows[:_MOST_ROWS]
        rows = [structs.replace(row, **dropped) for row in rows[_MOST_ROWS:]]
    yield from rows


def _row(call: GpuCall, is_attention: bool, is_fusable: bool) -> OperatorCalls:
    kernel, shown = call.kernels[0], call.inputs[:_MOST_INPUTS]
    is_known = call.flops or is_attention or not (call.kind in PRODUCTS or _UNKNOWN_WORK.search(call.name))
    transposing_s = sum(one.seconds for one in call.kernels if _TRANSPOSING_KERNEL.search(one.name))
    return OperatorCalls(
        name=call.name,
        kind=call.kind,
        stage=call.stage,
        module=_optimizer(kernel) if call.stage == "optimizer" else without_numbers(kernel.module),
        line=kernel.line,
        shapes=tuple(tensor.shape for tensor in shown),
        dtypes=tuple(tensor.dtype for tensor in shown),
        precision=_precision(call),
        attention=("math" if _is_math_attention(kernel) else "written out") if is_attention else "",
        is_channels_first=_is_channels_first(call, bool(transposing_s)),
        seconds=call.seconds,
        kernels=len(call.kernels),
        flops=call.flops,
        bytes=bytes_moved(call.name, call.inputs, call.flops) if is_known else 0,
        fusable_s=call.seconds * is_fusable,
        transposing_s=transposing_s,
    )


def is_fp32_product(kernel: str) -> bool:
    """Tells by its name whether a kernel multiplies floats without tensor cores."""
    return bool(_FP32_KERNEL.search(kernel)) and not _TENSOR_CORES.search(kernel)


def _precision(call: GpuCall) -> str:
    if not call.inputs:
        return "float" if any(is_fp32_product(kernel.name) for kernel in call.kernels) else ""
    precision = _PRECISIONS.get(max(call.inputs, key=lambda tensor: tensor.size).dtype, "")
    is_product = precision == "float" and call.kind in PRODUCTS
    return "tf32" if is_product and any(_TENSOR_CORES.search(one.name) for one in call.kernels) else precision


def _optimizer(kernel: Node) -> str:
    return next((update[1] for span in kernel.around() if (update := _UPDATE.match(span.name))), "")


def _is_math_attention(kernel: Node) -> bool:
    return any("attention_math" in one.name for one in (kernel.scope.forward or kernel).operators())


def _is_channels_first(call: GpuCall, transposes: bool) -> bool:
    if not call.inputs or not (call.kind == "convolution" or "batch_norm" in call.name):
        return False
    shape, _, strides = call.inputs[0]
    if len(strides) < 2:  # an older torch records none
        return transposes
    return len(shape) > 3 and strides[1] > 1
