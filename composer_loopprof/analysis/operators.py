"""The digests of several cycles, added up."""

from collections import Counter, defaultdict
from typing import Any

ROWS_PER_PHASE = 10
ROWS_WITHOUT_PHASE = 25
# A digest without `has_all_rows` holds only so many of each place's largest.
_CUT_AT = 25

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
    for key in _incomplete(digests, table, totals):
        del totals[key]
    rows = []
    taken: Counter[str] = Counter()
    for (phase, name), (count, seconds) in sorted(totals.items(), key=lambda item: -item[1][1]):
        taken[phase] += 1
        if taken[phase] <= (ROWS_PER_PHASE if phase else ROWS_WITHOUT_PHASE):
            rows.append({"name": name, "phase": phase or None, "count": count, "self_s": seconds})
    return rows


def _incomplete(
    digests: list[Digest], table: str, totals: dict[tuple[str, str], list[float]]
) -> set[tuple[str, str]]:
    """The rows that a cut digest lacks, where they ran in another cycle or could have 1% of their time."""
    seen = {(tuple(row["place"]), row["name"]) for digest in digests for row in digest.get(table, ())}
    incomplete = set()
    for digest in digests:
        by_place: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
        for row in () if digest.get("has_all_rows") else digest.get(table, ()):
            by_place[tuple(row["place"])][row["name"]] = row["self_s"]
        for place, kept in by_place.items():
            if len(kept) >= _CUT_AT:
                smallest = min(kept.values())
                for (phase, name), (_, seconds) in totals.items():
                    is_missing = phase == place[0] and name not in kept
                    if is_missing and ((place, name) in seen or smallest > 0.01 * seconds):
                        incomplete.add((phase, name))
    return incomplete
