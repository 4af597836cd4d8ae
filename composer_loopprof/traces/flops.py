"""The floating-point operations of an operator, from the shapes that torch.profiler recorded.

The formulas are those of torch.utils.flop_counter, which this process cannot import. They differ where that
counts more than the model needs: in a grouped convolution's backward pass, and in attention's.
"""

import json
from collections.abc import Callable
from math import prod

from .node import Node

Shapes = list[list[int]]


def _product(left: int, right: int) -> Callable[[Shapes, list[str]], int]:
    """A matrix product, batched or not, of the inputs at these positions."""
    return lambda shapes, values: 2 * prod(shapes[left]) * shapes[right][-1]


def _grouped_product(shapes: Shapes, values: list[str]) -> int:
    """One product for each expert. A matrix that is not batched is cut into their parts."""
    left, right = shapes[:2]
    return 2 * prod(left[-len(right) :]) * right[-1]


def _convolution(shapes: Shapes, values: list[str]) -> int:
    (batch, _, *positions), weights = shapes[:2]
    if values[6] != "True":  # a transposed one works once for each position of its input
        # A single stride, padding or dilation stands for all dimensions.
        settings = (numbers * len(positions) for numbers in map(json.loads, values[3:6]))
        positions = [
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip(
                positions, weights[2:], *settings, strict=False
            )
        ]
    return 2 * batch * prod(positions) * prod(weights)


def _convolution_backward(shapes: Shapes, values: list[str]) -> int:
    gradient, inputs, weights = shapes[:3]
    batch, _, *positions = inputs if values[7] == "True" else gradient
    wanted = json.loads(values[10].lower())[:2]  # the gradients of the input and of the weights
    return int(sum(wanted)) * 2 * batch * prod(positions) * prod(weights)


def _attention(shapes: Shapes, values: list[str]) -> int:
    query, key, value = shapes[:3]
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(shapes: Shapes, values: list[str]) -> int:
    return 2 * _attention(shapes[1:], values)


def _packed_attention(offsets: int, is_backward: bool) -> Callable[[Shapes, list[str]], int]:
    """Attention with positions before heads. The input at `offsets` may cut them into several sequences.

    The trace lacks their lengths, so they count as equally long, which gives the fewest FLOPs.
    """

    def formula(shapes: Shapes, values: list[str]) -> int:
        query, key, value = shapes[1:4] if is_backward else shapes[:3]
        sequences = max(1, prod(shapes[offsets]) - 1)
        return (4 if is_backward else 2) * prod(query[:-1]) * key[-3] * (query[-1] + value[-1]) // sequences

    return formula


_ATTENTION_KINDS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
FORMULAS: dict[str, Callable[[Shapes, list[str]], int]] = {
    **{f"aten::{name}": _product(0, 1) for name in ("mm", "bmm", "_scaled_mm", "_scaled_mm_v2", "_int_mm")},
    **{f"aten::{name}": _grouped_product for name in _GROUPED},
    **{f"aten::{name}": _product(1, 2) for name in ("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm")},
    "aten::_addmm_activation": _product(1, 2),
    "aten::convolution": _convolution,
    "aten::_convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **{f"aten::_scaled_dot_product_{kind}": _attention for kind in _ATTENTION_KINDS},
    **{f"aten::_scaled_dot_product_{kind}_backward": _attention_backward for kind in _ATTENTION_KINDS},
    "aten::_flash_attention_forward": _packed_attention(4, is_backward=False),
    "aten::_flash_attention_backward": _packed_attention(7, is_backward=True),
    "aten::_efficient_attention_forward": _packed_attention(5, is_backward=False),
    "aten::_efficient_attention_backward": _packed_attention(7, is_backward=True),
}


def flops_of(operator: Node) -> tuple[int, str] | None:
    """Gives the FLOPs of one of FORMULAS and its inputs' shapes as text, or None if the trace lacks those."""
    shapes = operator.shapes
    try:
        flops = FORMULAS[operator.name](shapes, operator.arguments().get("Concrete Inputs", []))
        text = ", ".join("x".join(map(str, shape)) for shape in shapes[:3] if shape)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
    return (flops, text) if isinstance(flops, int) and 0 < flops < 2**63 else None
