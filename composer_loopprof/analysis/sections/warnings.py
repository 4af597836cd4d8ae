"""The warnings of all ranks, as a short list."""

import re
from collections import Counter, defaultdict

from ..ranks import name_ranks
from ..report import Report
from ..run import RunData


def add_warnings(report: Report, data: RunData) -> None:
    report["warnings"] = _fold(data.warnings)
    report["damage"] = data.folder.damage


def _fold(by_rank: dict[int, list[str]]) -> list[str]:
    """Gives one line for each warning, with the ranks that had it.

    Warnings that differ only in numbers, such as those of a file's name, count as the same.
    """
    if len(by_rank) == 1:
        return next(iter(by_rank.values()))
    alike: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for rank, warnings in sorted(by_rank.items()):
        repeats: Counter[str] = Counter()
        for warning in warnings:
            pattern = re.sub(r"0x[0-9a-f]+|\d+", "0", warning)
            repeats[pattern] += 1
            alike[pattern, repeats[pattern]][rank] = warning
    lines = []
    for texts in alike.values():
        first, *others = texts
        if len(set(texts.values())) == 1:
            lines.append(f"{texts[first]} ({name_ranks(list(texts))})")
        else:
            lines.append(f"{texts[first]} (rank {first}; much the same on {name_ranks(others)})")
    return lines


def missing_ranks(ranks: list[int], world_size: int) -> list[str]:
    """Gives a warning if some ranks of the run have no record."""
    missing = sorted(set(range(world_size)) - set(ranks))
    if not missing:
        return []
    return [
        f"There is no record of {name_ranks(missing)}, of {world_size:,} ranks, so a straggler there cannot "
        "be found. If each node writes to a disk of its own, copy their run folders into one."
    ]
