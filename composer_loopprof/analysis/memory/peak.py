"""What the report says about memory: the `memory` key, and the detail that the views add to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...memory.allocations import Allocation, Line, peak_of, sources_of
from ...memory.batches import largest_batch
from ..report import MemoryRow, MemorySource, Where

_LISTED = 25
# A job that has kept this share of its peak since it was traced is still growing.
_GROWING_SHARE = 0.1


@dataclass
class Memory:
    """A peak, with the allocations of its step if they are known. The first fields are the report's."""

    device: str
    limit_bytes: int | None
    peak_bytes: int
    reserved_bytes: int | None
    phase: str | None
    batch: int | None
    largest_batch: int | None
    parts: dict[str, int]
    allocations: Sequence[Allocation] = ()
    held: Sequence[Allocation] = ()  # at the peak
    stream: str | None = None  # of the peak, if that is not the one that `batch` is about
    outside_bytes: int | None = None
    other_processes_bytes: int | None = None
    is_limit_given: bool = False
    # Under `ulimit -v`, the address space that counts against the limit and holds no memory.
    only_mapped_bytes: int | None = None
    # How many times its batch would fit, for a snapshot, which does not know that batch.
    batch_factor: float | None = None
    # Both are in the part `other`: what the job has kept since the traced step, and the rest of a peak that
    # came at another time.
    grown_bytes: int = 0
    unseen_bytes: int = 0
    # By change: "checkpointing", "bf16" or "fused optimizer".
    savings: dict[str, int] = field(default_factory=dict)
    rank_peaks: dict[int, int] = field(default_factory=dict)

    @property
    def share(self) -> float | None:
        return self.peak_bytes / self.limit_bytes if self.limit_bytes else None

    @property
    def is_growing(self) -> bool:
        return self.grown_bytes > _GROWING_SHARE * self.peak_bytes

    def row(self) -> MemoryRow:
        return MemoryRow(
            device=self.device,
            limit_bytes=self.limit_bytes,
            peak_bytes=self.peak_bytes,
            reserved_bytes=self.reserved_bytes,
            phase=self.phase,
            batch=self.batch,
            largest_batch=self.largest_batch,
            parts=self.parts,
            sources=[
                MemorySource(bytes=size, module=module, where=where_of(line))
                for size, module, line in sources_of(self.held)[:_LISTED]
            ],
        )


def where_of(line: Line | None) -> Where | None:
    return Where(file=line[0], line=line[1], function=line[2]) if line else None


def memory_of_allocations(
    allocations: Sequence[Allocation],
    device: str,
    limit_bytes: int | None,
    reserved_bytes: int | None,
    batch: int | None = None,
    repeats: bool = True,
) -> Memory:
    """Describes all the allocations on a GPU. Without a batch and a limit, it does not say what fits."""
    peak = peak_of(allocations)
    fits = largest_batch(allocations, batch, limit_bytes, repeats=repeats) if batch and limit_bytes else None
    return Memory(
        device,
        limit_bytes,
        peak.bytes,
        reserved_bytes,
        peak.phase,
        batch,
        fits,
        peak.parts,
        allocations,
        peak.held,
    )
