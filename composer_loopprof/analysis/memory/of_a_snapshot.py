"""The peak in a snapshot of torch's CUDA allocator: anyone's, or the one that a run has saved."""

from pathlib import Path

from ...memory.snapshot import Snapshot
from ...memory.snapshot_steps import kept_lines, sort_into_parts
from ...store.pickles import read_pickle
from .peak import Memory, memory_of_allocations


def read_snapshot(path: Path, device: int | None = None) -> Snapshot:
    """Gives a snapshot whose allocations have their parts. Raises ValueError if the file is none."""
    content = read_pickle(path)
    try:
        snapshot = Snapshot(content, device)
    except ValueError as error:
        raise ValueError(f"{path} is not a memory snapshot of torch's: {error}") from None
    sort_into_parts(snapshot)
    return snapshot


def memory_of_snapshot(snapshot: Snapshot, limit: int | None) -> Memory:
    kept = kept_lines(snapshot)[0]
    for one in snapshot.live:
        if one.line in kept:
            one.part, one.scales = "other", False
    return memory_of_allocations(
        snapshot.allocations, f"cuda:{snapshot.device}", limit, snapshot.peak_reserved
    )
