"""What stopped a job, as the page shows it: who waits for whom, and the memory when it ran out."""

from collections import defaultdict
from pathlib import PurePath
from typing import Any

from ...analysis.hangs import Hang
from ...analysis.shortage import Shortage
from ...analysis.waits import Why
from ...store.communication import Operation
from ...text import ranges, storable

_ABSENCES = {
    Why.ELSEWHERE: "not entered",
    Why.IN_ANOTHER: "in another operation",
    Why.BEHIND: "GPU is behind",
    Why.NOT_STARTED: "queued, not begun",
    Why.UNKNOWN: "not known",
}


def waits_data(hang: Hang | None) -> list[dict[str, Any]]:
    """Gives a row for each set of like ranks. Those that hold up the others come before those that wait."""
    if not hang or not (blockage := hang.blockage):
        return []

    def row(ranks: list[int], state: str, operation: Operation | None, is_cause: bool) -> dict[str, Any]:
        facts: dict[str, Any] = {"name": ranges(ranks), "state": state, "is_cause": is_cause}
        if operation:
            where = operation.where
            facts |= {"operation": storable(operation.name), "number": operation.number}
            facts |= {"group": storable(blockage.titles[operation.group]), "size": storable(operation.size)}
            facts["line"] = where and storable(f"{PurePath(where.file).name}:{where.line}")
        return facts

    rows = []
    for wait in blockage.waits:
        alike = defaultdict(list)
        for rank, absence in wait.absent.items():
            alike[absence].append(rank)
        for one, ranks in alike.items():
            rows.append(row(ranks, _ABSENCES[one.why], one.operation or wait.operation, True))
            if not one.operation:  # the line is that of the ranks that wait
                rows[-1]["line"] = None
        rows.append(row(wait.ranks, "waiting", wait.operation, False))
    return rows + ([row(blockage.in_turn, "held up in turn", None, False)] if blockage.in_turn else [])


def shortage_data(shortage: Shortage | None) -> dict[str, Any] | None:
    if not shortage:
        return None
    memory, growth = shortage.memory, shortage.growth
    beside = memory if memory and (shortage.room or 0) < memory.limit_bytes else None
    growing = growth.holders if growth else []
    held = [one for one in shortage.held if not any(one.line == other.line for other in growing)]
    holders = {"holds it": held, "holds more in each step": growing}
    holders["keeps unused memory reserved"] = [shortage.stranding] if shortage.stranding else []
    return {
        "rank": shortage.rank,
        "step": shortage.step,
        "phase": shortage.phase,
        "on_gpu": shortage.on_gpu,
        "limit": memory and memory.limit_bytes,
        "growth": growth and growth.bytes,
        "growth_per_step": growth and growth.per_step,
        "parts": {
            "held": shortage.used,
            "unused": shortage.unused,
            "outside": beside and beside.outside_bytes,
            "others": beside and beside.other_processes_bytes,
            "asked": shortage.asked,
        },
        "holders": [
            {
                "name": storable("{}:{} in {}".format(PurePath(one.line[0]).name, *one.line[1:]))
                if one.line
                else "(no line)",
                "bytes": one.size,
                "role": role,
                "variable": one.variable or None,
            }
            for role, own in holders.items()
            for one in own
        ],
    }
