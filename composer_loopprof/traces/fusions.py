"""Calls that one kernel could do together: written-out attention, and chains of memory-bound operators."""

import re
from collections import defaultdict
from itertools import groupby

from .gpu_calls import GpuCall
from .tensors import Tensor, factors

_SOFTMAX = ("aten::_softmax", "aten::_safe_softmax")
_BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_FUSABLE_KINDS = ("elementwise", "reduction", "copy", "normalization")
# The compiler leaves these as they are, or gains little on them.
_UNFUSABLE = re.compile("batch_norm|pool|index|scatter|embedding|cum|foreach")


def attention_calls(calls: list[GpuCall]) -> set[GpuCall]:
    """Finds the calls that make or read attention's scores, forward and backward.

    Scores are what one batched product gives, a softmax takes, and another product uses.
    """
    products = {call: factors(call.name, call.inputs) for call in calls if call.name in _BATCHED_PRODUCTS}
    scores = {_outline(call.inputs[0]) for call in calls if call.name in _SOFTMAX and call.inputs}
    scores &= {_outline(tensors[2]) for tensors in products.values() if tensors}
    scores &= {_outline(tensors[0]) for tensors in products.values() if tensors}
    return {
        call
        for call in (calls if scores else ())
        if call in products or not call.flops
        if scores.intersection(map(_outline, products.get(call, call.inputs)))
    }


def _outline(tensor: Tensor) -> tuple[int, ...]:
    """Gives what stays the same when batch and heads are merged, or the matrices are transposed."""
    return (tensor.size, *sorted(tensor.shape[-2:]))


def fusable_calls(calls: list[GpuCall], attention: set[GpuCall]) -> set[GpuCall]:
    """Finds the calls whose time goes away once each chain of memory-bound operators is one kernel.

    That kernel reads its inputs and writes its result once, so it takes about as long as the chain's slowest
    call. Tensors of another size, such as weights among activations, have a chain of their own.
    """
    fusable: set[GpuCall] = set()
    for (stage, can_fuse), run in groupby(calls, lambda one: (one.stage, _can_fuse(one, attention))):
        chains = defaultdict(list)
        for call in run if can_fuse and stage not in ("optimizer", "other") else ():
            chains[max(tensor.size for tensor in call.inputs)].append(call)
        for chain in chains.values():
            fusable.update(sorted(chain, key=lambda call: call.seconds)[:-1])
    return fusable


def _can_fuse(call: GpuCall, attention: set[GpuCall]) -> bool:
    is_eager = call.name.startswith("aten::") and not _UNFUSABLE.search(call.name)
    return is_eager and call.kind in _FUSABLE_KINDS and bool(call.inputs) and call not in attention
