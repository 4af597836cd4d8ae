"""The report on a snapshot of torch's CUDA allocator, which has no run record."""

from pathlib import Path

from ..memory.batches import largest_batch
from ..memory.snapshot_steps import kept_lines, step_starts
from .findings import find
from .findings.base import Context
from .limit import limits_of
from .memory.of_a_snapshot import memory_of_snapshot, read_snapshot
from .report import empty_report
from .results import Analysis
from .shortage import shortage_in_snapshot


def analyse_snapshot(path: Path, gpu_memory: int | None) -> Analysis:
    """Raises ValueError if the file is no snapshot."""
    snapshot, report = read_snapshot(path), empty_report([])
    if not snapshot.allocations and not snapshot.failure:
        raise ValueError(f"{path} is a snapshot without any allocation: it was taken before the GPU was used")
    shortage = shortage_in_snapshot(snapshot, gpu_memory)
    limit = shortage.memory.limit_bytes if shortage and shortage.memory else gpu_memory
    memory = memory_of_snapshot(snapshot, limit)
    memory.is_limit_given = bool(gpu_memory)
    if limit and not shortage and step_starts(snapshot) and not kept_lines(snapshot)[0]:
        percent = largest_batch(snapshot.allocations, 100, limit, repeats=False)
        memory.batch_factor = None if percent is None else percent / 100
    context = Context([], {}, {}, memory=memory)
    context.shortage = shortage
    pairs = find(context)
    report["memory"], report["findings"] = memory.row(), [row for _, row in pairs]
    report["not_checked"] = [
        "Time, modules and the batch's size: a snapshot has none. Profile the job itself."
    ]
    if not snapshot.has_history:
        report["not_checked"].append(
            "The peak, and whether an allocation failed: the snapshot has no history, so this is the moment "
            "at which it was taken. Call torch.cuda.memory._record_memory_history() first."
        )
    elif len(step_starts(snapshot)) < 2:
        report["not_checked"].append("Memory that grows: the history has fewer than three steps.")
    if limit is None:
        report["not_checked"].append(
            "What would fit: the snapshot does not hold the limit. Pass --gpu-memory."
        )
    found = [finding for finding, _ in pairs]
    limits = limits_of(context, found)
    return Analysis(report, found, memory=memory, snapshot=str(path), limits=limits, shortage=shortage)
