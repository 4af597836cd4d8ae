"""Allocations with their lifetimes, and what they add up to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct, structs

PARTS = ("parameters", "gradients", "optimizer", "activations", "other")
# The birth of what was there when the recording began.
BEFORE = -1
# `thinned` keeps so many as they are, and cuts the recording into so many stretches for the rest.
_KEPT, _STRETCHES = 3000, 40

# A file, a line in it, and the function.
Line = tuple[str, int, str]


class Allocation(Struct, array_like=True, gc=False):
    """One block of memory. Its moments count the allocations and frees of the recording, from 0."""

    size: int
    born: int = BEFORE
    died: int | None = None  # None if it outlasts the recording
    part: str = "other"
    scales: bool = False  # whether its size is in proportion to the batch
    phase: str = ""  # in which it was born
    module: str | None = None  # the model itself has the empty name
    line: Line | None = None
    operator: str = ""

    @property
    def is_updates_temporary(self) -> bool:
        return self.phase == "optimizer" and self.part == "other" and self.died is not None

    def is_alive(self, moment: int) -> bool:
        return self.born <= moment and (self.died is None or moment < self.died)


@dataclass(frozen=True)
class Peak:
    """The fullest moment. `parts` has every one of PARTS, and adds up to `bytes`."""

    bytes: int
    moment: int
    phase: str | None
    parts: dict[str, int]
    held: list[Allocation]


class Lifetimes:
    """Adds up any sizes over the lifetimes of some allocations."""

    def __init__(self, allocations: Sequence[Allocation]) -> None:
        self.sizes = np.array([one.size for one in allocations], np.float64)
        self.scales = np.array([one.scales for one in allocations], bool)
        changes = {moment for one in allocations for moment in (one.born, one.died) if moment is not None}
        self.moments = np.array(sorted(changes | {BEFORE}))
        never = self.moments[-1] + 1
        self._born = self.moments.searchsorted([one.born for one in allocations])
        self._died = self.moments.searchsorted([never if a.died is None else a.died for a in allocations])

    def in_use(self, sizes: np.ndarray) -> np.ndarray:
        """Gives the bytes in use at each of `moments`, if the allocations have these sizes."""
        born, died = (np.bincount(at, sizes, len(self.moments) + 1) for at in (self._born, self._died))
        return np.cumsum(born - died)[:-1]

    def scaled(self, factor: float) -> np.ndarray:
        """Gives the sizes for a batch that is `factor` times as large."""
        return np.where(self.scales, np.ceil(self.sizes * factor), self.sizes)


def peak_of(allocations: Sequence[Allocation]) -> Peak:
    lifetimes = Lifetimes(allocations)
    moment = int(lifetimes.moments[lifetimes.in_use(lifetimes.sizes).argmax()])
    held = [one for one in allocations if one.is_alive(moment)]
    parts = dict.fromkeys(PARTS, 0)
    for one in held:
        parts[one.part] += one.size
    phase = next((one.phase for one in held if one.born == moment), "")
    return Peak(sum(parts.values()), moment, phase or None, parts, held)


def chart_of(
    allocations: Sequence[Allocation], most_columns: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Gives each column's moment, and each part's bytes at it. That is its fullest, so no peak is lost."""
    lifetimes = Lifetimes(allocations)
    parts = np.array([one.part for one in allocations])
    in_use = np.array([lifetimes.in_use(lifetimes.sizes * (parts == part)) for part in PARTS])
    totals = in_use.sum(axis=0)
    # It ends with the last allocation, since a free does not tell its phase.
    moments = np.flatnonzero(lifetimes.moments <= max([0, *(one.born for one in allocations)]))
    columns = np.array_split(moments, min(most_columns, len(moments)))
    fullest = [column[totals[column].argmax()] for column in columns]
    return lifetimes.moments[fullest], dict(zip(PARTS, in_use[:, fullest].astype(np.int64), strict=True))


def sources_of(held: Iterable[Allocation]) -> list[tuple[int, str | None, Line | None]]:
    """Gives the bytes of each module and line, largest first. What has neither is left out."""
    totals: Counter[tuple[str | None, Line | None]] = Counter()
    for one in held:
        if one.module is not None or one.line:
            totals[one.module, one.line] += one.size
    return [(size, module, line) for (module, line), size in totals.most_common()]


def thinned(allocations: list[Allocation]) -> list[Allocation]:
    """Joins the smallest of very many, so that they are quick to store and replay. The peak stays the same.

    Those that are joined begin and end in the same stretches, and count for the time that all of them share.
    """
    if len(allocations) <= _KEPT:
        return allocations
    by_size, peak = sorted(allocations, key=lambda one: -one.size), peak_of(allocations).moment
    moments = [one.born for one in allocations if one.born != BEFORE] or [0]
    width = (max(moments) - min(moments)) // _STRETCHES + 1
    groups: dict[tuple[object, ...], Allocation] = {}
    for one in by_size[_KEPT:]:
        stretches = one.born // width, None if one.died is None else one.died // width
        source = (one.module, one.line) if one.is_alive(peak) else None
        if source or stretches[0] != stretches[1]:
            key = (*stretches, source, one.part, one.scales)
            group = groups.setdefault(key, structs.replace(one, size=0))
            group.size += one.size
            if one.born > group.born:
                group.born, group.phase = one.born, one.phase
            group.died = group.died and one.died and min(group.died, one.died)
    return [*by_size[:_KEPT], *groups.values()]
