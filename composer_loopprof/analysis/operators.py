"""The digests of several cycles, added up."""

from collections import Counter, defaultdict
from typing import Any

ROWS_PER_PHASE = 10

Digest = dict[str, Any]


def operator_tables(digests: list[Digest]) -> dict[str, Any]:
    gpu: Counter[str] = Counter()
    for digest in digests:
        gpu.update(digest.get("gpu") or {})
    return {
        "operators": _by_phase(digests, "operators"),
        "kernels": _by_phase(digests, "kernels"),
        "gpu": dict(gpu) or None,
    }


def _by_phase(digests: list[Digest], table: str) -> list[dict[str, Any]]:
    totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0.0])
    for digest in digests:
        for row in digest.get(table, ()):
            total = totals[row["place"][0], row["name"]]
            total[0] += row["count"]
            total[1] += row["self_s"]
    rows = []
    taken: Counter[str] = Counter()
    for (phase, name), (count, seconds) in sorted(totals.items(), key=lambda item: -item[1][1]):
        taken[phase] += 1
        if taken[phase] <= ROWS_PER_PHASE or not phase:
            rows.append({"name": name, "phase": phase or None, "count": count, "self_s": seconds})
    return rows
