"""The largest batch that fits, from the allocations of one batch size."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from .allocations import BEFORE, Allocation, Lifetimes
from .caching_allocator import MIB, SMALL, DoesNotFit, LargePool, rounded_up

# Left free for what one batch size does not show, such as the workspace of another kernel.
_SPARE = 0.03
# The first step makes the optimizer's state, and the next ones have to fit around it.
_STEPS = 3
_LARGEST = 2**31


def largest_batch(
    allocations: Sequence[Allocation], batch: float, room: float, is_cached: bool = True, repeats: bool = True
) -> int | None:
    """Estimates the largest batch that fits into `room` bytes. It is 0 if none does.

    Every moment is scaled, so the peak may move. The result is None if nothing grows with the batch.

    Args:
        allocations: Those of a step with `batch` samples.
        is_cached: Whether they come from torch's CUDA allocator, whose segments are then replayed.
        repeats: Whether they are one step of many. If not, they are a job's history from its start.
    """
    lifetimes, room = Lifetimes(allocations), room * (1 - _SPARE)
    if not lifetimes.sizes[lifetimes.scales].any():
        return None

    def is_too_large(size: int) -> bool:
        return bool(lifetimes.in_use(lifetimes.scaled(size / batch)).max() > room)

    most = bisect_left(range(1, _LARGEST), True, key=is_too_large)
    if not is_cached:
        return most
    replay = _Replay(allocations, _STEPS if repeats else 1)
    # Fragments come and go with the sizes, so a batch may fit by luck where a smaller one does not.
    # One counts only if the next smaller one fits too.
    found, size, misses = 0, most, 0
    while size:
        if not replay.fits(size / batch, room):
            found, misses = 0, misses + 1
        elif found:
            break
        else:
            found = size
        size -= max(1, size * min(1 + misses // 16, 10) // 100)  # in percent, more after many misses
    return found


class _Replay:
    """Runs a job's first steps through the model of the allocator."""

    def __init__(self, allocations: Sequence[Allocation], steps: int) -> None:
        self._all, self._steps = _as_tensors(allocations), steps
        self._lifetimes = Lifetimes(self._all)
        births = [(one.born, True, at) for at, one in enumerate(self._all) if one.born != BEFORE]
        deaths = [(one.died, False, at) for at, one in enumerate(self._all) if one.died is not None]
        self._events = [event[1:] for event in sorted(births + deaths)]
        self._first_events = self._events_of_first_step(births + deaths)
        self._inherited = [at for _, _, at in deaths if self._all[at].born == BEFORE]
        self._left_over = [at for _, _, at in births if self._all[at].died is None]

    def _events_of_first_step(self, events: list[tuple[int, bool, int]]) -> list[tuple[bool, int]]:
        """The optimizer's state comes after the gradients, and lands in segments that activations left."""
        gradients = [one for one in self._all if one.part == "gradients"]
        last_born = max((one.born for one in gradients), default=BEFORE)
        moments = [one.born for one in self._all if one.phase == "optimizer"]
        moments += [one.died for one in gradients if one.died is not None]
        update = min((moment for moment in moments if moment > last_born), default=_LARGEST)
        standing = [
            (update - 0.5 if one.part == "optimizer" and self._steps > 1 else BEFORE, True, at)
            for at, one in enumerate(self._all)
            if one.born == BEFORE and (one.died is None or self._steps == 1)
        ]
        return [event[1:] for event in sorted([*standing, *events])]

    def fits(self, factor: float, room: float) -> bool:
        sizes = self._lifetimes.scaled(factor)
        small = int(self._lifetimes.in_use(sizes * (sizes <= SMALL)).max())
        large = (sizes * (sizes > SMALL)).astype(int).tolist()
        try:
            for grows_down in (True, False):
                self._run(LargePool(room - rounded_up(small, 2 * MIB), grows_down), large)
        except DoesNotFit:
            return False
        return True

    def _run(self, pool: LargePool, sizes: list[int]) -> None:
        addresses: dict[int, int] = {}
        for step in range(self._steps):
            if step:
                self._hand_over(pool, sizes, addresses)
            for is_birth, at in self._events if step else self._first_events:
                if is_birth and sizes[at]:
                    addresses[at] = pool.allocate(sizes[at])
                elif at in addresses:
                    pool.free(addresses.pop(at))

    def _hand_over(self, pool: LargePool, sizes: list[int], addresses: dict[int, int]) -> None:
        """What a step leaves behind, such as its gradients, is what the next one finds and frees."""
        left = defaultdict(list)
        for at in self._left_over:
            if at in addresses:
                left[sizes[at]].append(addresses.pop(at))
        for at in self._inherited:
            if left[sizes[at]]:
                addresses[at] = left[sizes[at]].pop()
        for address in (address for alike in left.values() for address in alike):
            pool.free(address)
        for at in self._inherited:
            if sizes[at] and at not in addresses:
                addresses[at] = pool.allocate(sizes[at])


def _as_tensors(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Cuts up parameters and state that are known only as a sum. The gradients tell their tensors' sizes."""
    gradients = [a.size for a in allocations if a.part == "gradients" and a.born != BEFORE][::-1]
    whole, tensors = sum(gradients), []
    for one in allocations:
        copies = min(8, round(one.size / whole)) if whole and one.part in ("parameters", "optimizer") else 0
        if copies and one.born == BEFORE and one.died is None:
            share = min(1.0, one.size / (copies * whole))
            sizes = [int(size * share) for size in gradients for _ in range(copies)]
            tensors += [Allocation(size, part=one.part) for size in (*sizes, one.size - sum(sizes))]
        else:
            tensors.append(one)
    return tensors
