"""What a snapshot does not say, worked out from its phases: its steps, each allocation's part, and a leak."""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import groupby, pairwise

from .allocations import BEFORE, Allocation, Line
from .snapshot import Snapshot, bytes_by_line

# Autocast is taken to be on if this share of the weights' bytes is allocated again in half the size.
_CAST_SHARE = 0.5


def step_starts(snapshot: Snapshot) -> list[int]:
    """Gives the moments at which a forward pass follows a backward pass, or with none the loop's own code."""
    born = [one for one in snapshot.allocations if one.born != BEFORE]
    between = "backward" if any(one.phase == "backward" for one in born) else "other"
    born = [one for one in born if one.phase in ("forward", between)]
    return [later.born for one, later in pairwise(born) if (one.phase, later.phase) == (between, "forward")]


def kept_lines(snapshot: Snapshot) -> tuple[Counter[Line], float]:
    """Gives the live bytes of the lines that leave something behind in step after step, and a step's share.

    The last step is unfinished, so what it holds is no evidence.
    """
    starts, by_step = step_starts(snapshot), defaultdict[Line, Counter[int]](Counter)
    for one in snapshot.live:
        if one.line and one.born != BEFORE and (step := bisect_right(starts, one.born)) < len(starts):
            by_step[one.line][step] += one.size
    lines = {line: sizes for line, sizes in by_step.items() if len(sizes) >= max(2, len(starts) // 2)}
    kept = bytes_by_line(one for one in snapshot.live if one.line in lines)
    return kept, sum(sizes.total() / len(sizes) for sizes in lines.values())


def sort_into_parts(snapshot: Snapshot) -> list[Allocation]:
    """Sets each allocation's part, and whether it grows with the batch. Returns them all."""
    known = (
        one for one in snapshot.allocations if one.born != BEFORE and one.phase in ("forward", "backward")
    )
    passes = [(phase, list(born)) for phase, born in groupby(known, lambda one: one.phase)]
    for one in snapshot.allocations:
        if one.phase in ("forward", "backward"):
            one.part, one.scales = "activations", one.born != BEFORE
        elif one.died is None:
            one.part = {"set-up": "parameters", "optimizer": "optimizer"}.get(one.phase, "other")
        elif one.phase == "other":
            one.scales = True  # such as the batch itself
    weights = Counter(one.size for one in snapshot.allocations if one.part == "parameters")
    if not weights:
        weights = _find_older_weights(snapshot, [born for phase, born in passes if phase == "backward"])
    for phase, born in passes:
        if phase == "backward":
            for one in _matching(_outlasting(born), weights):
                one.part, one.scales = "gradients", False
        halves = Counter({size // 2: count for size, count in weights.items()})
        casts = _matching([one for one in born if one.scales], halves)
        if sum(one.size for one in casts) > _CAST_SHARE * sum(halves.elements()):
            for one in casts:
                one.scales = False
    for one in snapshot.allocations:
        one.phase = "other" if one.phase == "set-up" else one.phase
    return snapshot.allocations


def _outlasting(born: list[Allocation]) -> list[Allocation]:
    """Gives those of a pass's allocations that are alive at its end, the longest-lived first."""
    alive = [one for one in born if one.is_alive(born[-1].born)]
    return sorted(alive, key=lambda one: (one.died is not None, -(one.died or 0)))


def _matching(allocations: list[Allocation], sizes: Counter[int]) -> list[Allocation]:
    """Picks an allocation for each of these sizes, as far as there is one."""
    left, picked = sizes.copy(), []
    for one in allocations:
        if left[one.size] > 0:
            left[one.size] -= 1
            picked.append(one)
    return picked


def _find_older_weights(snapshot: Snapshot, backward_passes: list[list[Allocation]]) -> Counter[int]:
    """Weights from before the history have no stack. They have the sizes of their gradients, as has state."""
    gradients: Counter[int] = Counter()
    for born in backward_passes:
        gradients |= Counter(one.size for one in _outlasting(born))
    older = [one for one in snapshot.live if not one.phase and one.size in gradients]
    weights = _matching(older, gradients)
    for one in older:
        one.part = "optimizer"
    for one in weights:
        one.part = "parameters"
    return Counter(one.size for one in weights)
