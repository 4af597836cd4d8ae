"""Two runs side by side, as text."""

from typing import Any

from ..analysis.compare import Comparison
from ..text import duration
from .tables import join_sections, notices, paragraph, seconds, table

_CALLBACKS = 8
# Rows that are a smaller part of the step in both runs are left out.
_LEAST_SHARE = 0.005


def render_comparison(comparison: Comparison) -> str:
    sections = [[*paragraph(f"A: {comparison['a']}"), *paragraph(f"B: {comparison['b']}")]]
    sections.append(notices(comparison["warnings"]))
    for name, stream in comparison["streams"].items():
        phases = sorted(stream["phases"].items(), key=lambda item: -abs(item[1]["change_s"]))
        callbacks = [(row["name"], row) for row in stream["callbacks"]]
        sections.append([*paragraph(_verdict(name, stream)), *_table("phase", phases, stream)])
        sections.append(_table("callback", callbacks, stream)[: _CALLBACKS + 1])
    if (limit := comparison["fail_above_percent"]) is not None:
        failed = ", ".join(comparison["failed"])
        outcome = f"Failed: {failed} is" if failed else "Passed: nothing is clearly"
        sections.append(paragraph(f"{outcome} slower by more than {limit:g}%."))
    return join_sections(sections)


def _verdict(name: str, stream: dict[str, Any]) -> str:
    change = f"{stream['change']:+.1%}, noise {stream['noise_s'] / stream['a_s']:.1%}"
    verdict = "no change beyond noise" if stream["verdict"] == "same" else f"B is {stream['verdict']}"
    text = f"{name}: {verdict}, {duration(stream['a_s'])} -> {duration(stream['b_s'])} a step ({change})."
    return text + (f" Main cause: {stream['cause']}." if stream["cause"] else "")


def _table(title: str, rows: list[tuple[str, dict[str, Any]]], stream: dict[str, Any]) -> list[str]:
    cells = [
        [
            name,
            seconds(row["a_s"]),
            seconds(row["b_s"]),
            ("+" if row["change_s"] > 0 else "") + duration(row["change_s"]),
            duration(row["noise_s"]),
            "" if row["verdict"] == "same" else row["verdict"],
        ]
        for name, row in rows
        if max(row["a_s"] or 0, row["b_s"] or 0) >= _LEAST_SHARE * stream["a_s"]
    ]
    return table([f"{title}, per step", "A", "B", "change", "noise", ""], cells, left=(0, 5)) if cells else []
