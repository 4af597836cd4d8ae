"""Estimates of what a change to the job would take off its peak."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from .allocations import BEFORE, Allocation, Lifetimes, peak_of


def with_a_fused_optimizer(allocations: Sequence[Allocation]) -> int:
    """Gives the peak without the temporaries of the update."""
    return peak_of([one for one in allocations if not one.is_updates_temporary]).bytes


def with_bf16(allocations: Sequence[Allocation]) -> int:
    """Gives the peak under autocast, which adds a copy of the weights and at best halves the activations."""
    lifetimes = Lifetimes(allocations)
    is_halved = np.array([one.part == "activations" for one in allocations])
    casts = sum(one.size for one in allocations if one.part == "parameters") // 2
    return int(lifetimes.in_use(lifetimes.sizes / (1 + is_halved)).max()) + casts


def with_checkpointing(allocations: Sequence[Allocation]) -> int:
    """Gives the peak if each numbered layer keeps only its result, and is computed again in backward."""
    born = sorted((one for one in allocations if one.born != BEFORE), key=lambda one: one.born)
    backward = next((one.born for one in born if one.phase == "backward"), 0)
    layers = {_layer(one.module or "") for one in born}
    saved, rest = defaultdict(list), [one for one in allocations if one.born == BEFORE]
    for one in born:
        layer = _layer(one.module or "") or one.module
        if layer and layer in layers and one.part == "activations" and one.born < backward < (one.died or 0):
            saved[layer].append(one)
        else:
            rest.append(one)
    for held in saved.values():
        # The layer's backward begins about when the first of what it saved is freed.
        again = min(one.died or 0 for one in held) - 1
        rest += [structs.replace(one, born=again) for one in held]
        sizes = sorted(one.size for one in held if one.scales)
        rest.append(Allocation(sizes[len(sizes) // 2] if sizes else 0, held[-1].born, again))
    return peak_of(rest).bytes


def _layer(module: str) -> str:
    """Gives `blocks.3` for `blocks.3.mlp`. A numbered module without children has nothing to drop."""
    names = module.split(".")
    at = next((at for at, name in enumerate(names[:-1]) if name.isdigit()), None)
    return "" if at is None else ".".join(names[: at + 1])
