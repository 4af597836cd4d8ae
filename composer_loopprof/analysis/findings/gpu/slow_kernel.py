"""Costly operators that are far from both of the card's limits, for a reason that no other rule knows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod

from ....traces.operator_calls import OperatorCalls
from ...roofline import LARGE_KERNEL_S, bound_of
from ..base import Context, Finding
from .kernels import BusyGpu, Savings, busy_gpus, largest, seconds_of

# Healthy norms and attention come as low as a fifth of their limit.
FAR = 0.15
# No change is known, so it must be worth a search.
SLOW_SHARE = 0.1

# By a part of the operator's name.
_CURES = {
    "index_put|index_add|scatter|embedding": (
        "Equal indices are added up one after another. Look up rows with F.embedding or index_select in "
        "place of x[indices], and see whether torch.use_deterministic_algorithms is on."
    ),
    "conv": (
        "Try channels_last, fewer groups, and torch.backends.cudnn.benchmark = True if the shapes are fixed."
    ),
    "attention": "Try another kernel with torch.nn.attention.sdpa_kernel, and is_causal=True for a mask.",
    "mm": "Join small or thin products into one large one.",
    "softmax|norm|sum|mean|max|min": "Make the dimension that it reduces the last, or try torch.compile.",
}
_ANY_CURE = "Try contiguous inputs, another operator for the same result, or torch.compile."


def slow_kernel(context: Context) -> Iterator[Finding]:
    """Finds operators that would still be far from their limit after the earlier findings' changes."""
    for gpu in busy_gpus(context):
        by_name: defaultdict[str, Savings] = defaultdict(dict)
        for row in gpu.rows:
            left_s = row.seconds * prod(1 - found.claim.operators.get(row, 0.0) for found in context.found)
            if row.seconds > LARGE_KERNEL_S * row.kernels and 0 < _least_s(row, gpu) < FAR * left_s:
                by_name[row.name][row] = row.seconds - gpu.usual_s(row)
        for name, savings in by_name.items():
            worst = largest(savings, lambda row: row)
            shapes = ", ".join("x".join(map(str, shape)) for shape in worst.shapes)
            nearness = sum(_least_s(row, gpu) for row in savings) / seconds_of(savings)
            cure = next((text for words, text in _CURES.items() if re.search(words, name)), _ANY_CURE)
            yield from gpu.finding(
                "slow_kernel",
                f"{name} is far from the GPU's limits",
                savings,
                f"{name}{gpu.inside(savings)} ({worst.stage}{shapes and f', on {shapes}'}) reaches "
                f"{nearness:.1%} of what the GPU's arithmetic and memory allow. It takes",
                f"{cure} The prediction assumes a kernel of usual speed. It may round differently.",
                least_share=SLOW_SHARE,
            )


def _least_s(row: OperatorCalls, gpu: BusyGpu) -> float:
    bound = bound_of(row, gpu.card) if gpu.card else None
    return bound.least_s if bound else 0.0
