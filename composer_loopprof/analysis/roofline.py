"""How near an operator is to the limits of its card: the rate of arithmetic, and that of memory."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..traces.operator_calls import OperatorCalls
from .peaks import Card

# The share of its limit that a well-made kernel reaches, by its class. A norm reads its input twice.
_USUAL_SHARES = {"matmul": 0.7, "convolution": 0.5, "attention": 0.5, "normalization": 0.35}
_USUAL_SHARE_OF_BANDWIDTH = 0.85
# A shorter kernel cannot fill a GPU, so its rate says little.
LARGE_KERNEL_S = 50e-6
# A smaller call may find its tensors in the cache, and so seem faster than the memory is.
_BEYOND_THE_CACHE_BYTES = 100e6


@dataclass(frozen=True)
class Bound:
    """The least time that some calls need, the limit that sets it, and how near they come, from 0 to 1."""

    least_s: float
    limit: str  # compute or memory
    nearness: float


def bound_of(row: OperatorCalls, card: Card) -> Bound | None:
    """Sets a row against the card's limits for its type. It is None if its work is not known."""
    peak = card.flops_per_s.get(precision_of(row, card))
    if not (row.bytes and row.seconds) or (row.flops and not peak):
        return None
    computing_s, moving_s = row.flops / peak if peak else 0.0, row.bytes / card.bytes_per_s
    # The cache, a causal mask or Winograd's method can take a call below its limit.
    least_s = min(row.seconds, max(computing_s, moving_s))
    return Bound(least_s, "compute" if computing_s > moving_s else "memory", least_s / row.seconds)


def precision_of(row: OperatorCalls, card: Card) -> str:
    """A product that is far faster than fp32 can be uses TF32, whatever its kernel's name is."""
    is_too_fast = row.flops > 1.5 * card.flops_per_s["float"] * row.seconds
    return "tf32" if row.precision == "float" and row.kind != "attention" and is_too_fast else row.precision


def usual_s(kind: str, card: Card, precision: str, flops: float, moved_bytes: float) -> float:
    """Gives the time that a well-made kernel of a class takes for this work."""
    least_s = max(flops / card.flops_per_s[precision] if flops else 0.0, moved_bytes / card.bytes_per_s)
    return least_s / _USUAL_SHARES.get(kind, _USUAL_SHARE_OF_BANDWIDTH)


def estimated_card(rows: Iterable[OperatorCalls]) -> Card | None:
    """Estimates an unknown card's limits from its fastest calls. It is None without a large one."""
    best, bandwidth = dict.fromkeys(("half", "tf32", "float", "double"), 1.0), 0.0
    for row in (row for row in rows if row.seconds > LARGE_KERNEL_S * row.kernels):
        if row.kind in ("matmul", "convolution") and row.precision in best:
            best[row.precision] = max(best[row.precision], row.flops / row.seconds / _USUAL_SHARES[row.kind])
        elif row.kind == "elementwise" and row.bytes > _BEYOND_THE_CACHE_BYTES * row.count:
            bandwidth = max(bandwidth, row.bytes / row.seconds / _USUAL_SHARE_OF_BANDWIDTH)
    # For a type that did not run: 16 bits are at least twice as fast as 32 wherever there are tensor cores.
    best["float"] = max(best["float"], best["double"])
    best["tf32"] = max(best["tf32"], best["float"])
    best["half"] = max(best["half"], 2 * best["tf32"])
    return Card(best, bandwidth) if bandwidth else None
