"""Two runs side by side, as text. The page shows the same sentences and rows."""

from pathlib import PurePath
from typing import Any

from ..analysis.compare import Comparison, judged
from ..text import duration
from .tables import join_sections, notices, paragraph, seconds, table

_CALLBACKS = 8
# Rows that are a smaller part of the step in both runs are left out.
_LEAST_SHARE = 0.005
FINDINGS = {"gone": "Findings that are gone", "new": "New findings", "still": "Findings that remain"}

Rows = list[tuple[str, dict[str, Any]]]


def render_comparison(comparison: Comparison) -> str:
    sections = [[*paragraph(f"A: {comparison['a']}"), *paragraph(f"B: {comparison['b']}")]]
    sections.append(notices(comparison["warnings"]))
    for name, stream in comparison["streams"].items():
        sections.append([line for text in sentences(name, stream) for line in paragraph(text)])
        sections += [_table(title, rows) for title, rows in tables(stream).items()]
    for key, title in FINDINGS.items():
        found = comparison["findings"][key]
        lines = [
            line for row in found for line in paragraph(f"{row['kind']}: {row['evidence']}", "  - ", "    ")
        ]
        sections.append([title, *lines] if lines else [])
    sections.append(paragraph(gate(comparison)))
    return join_sections(sections)


def gate(comparison: Comparison) -> str:
    if (limit := comparison["fail_above_percent"]) is None:
        return ""
    failed = ", ".join(comparison["failed"])
    outcome = f"Failed: {failed} is" if failed else "Passed: nothing is clearly"
    return f"{outcome} slower by more than {limit:g}%."


def sentences(name: str, stream: dict[str, Any]) -> list[str]:
    """Gives a stream's verdict, what it was judged by, and the gain beside its prediction."""
    row, unit = judged(stream), _unit(stream)
    change = f"{row['change']:+.1%}, noise {row['noise_s'] / row['a_s']:.1%}"
    verdict = "no change beyond noise" if stream["verdict"] == "same" else f"B is {stream['verdict']}"
    text = f"{name}: {verdict}, {duration(row['a_s'])} -> {duration(row['b_s'])} a {unit} ({change})."
    found = [text + (f" Main cause: {stream['cause']}." if stream["cause"] else "")]
    if work := stream["work"]:
        a, b = (f"{work[side]:,.1f}".removesuffix(".0") for side in "ab")
        found.append(
            f"It is judged by the {unit}, because a step has {a} {unit}s in A and {b} in B. "
            f"A step takes {duration(stream['a_s'])} -> {duration(stream['b_s'])}."
        )
    if (predicted := stream["predicted_gain"]) is not None:
        found.append(
            f"The findings that are gone predicted a gain of {predicted:.0%}; "
            f"{stream['measured_gain']:.0%} was measured."
        )
    return found


def tables(stream: dict[str, Any]) -> dict[str, Rows]:
    """Gives a stream's tables by title, with the largest change first."""
    least_s, unit = _LEAST_SHARE * judged(stream)["a_s"], _unit(stream)
    named = {
        "phase": [(name, judged(row)) for name, row in stream["phases"].items()],
        "callback": [(row["name"], judged(row)) for row in stream["callbacks"]],
        "line (sampled)": [(_line(row), row) for row in stream["lines"]],
        "module (traced)": [(f"{row['name'] or 'model'} ({row['type']})", row) for row in stream["modules"]],
    }
    shown = {}
    for title, rows in named.items():
        rows = [(name, row) for name, row in rows if max(row["a_s"] or 0, row["b_s"] or 0) >= least_s]
        rows.sort(key=lambda item: -abs(item[1]["change_s"]))
        if rows:
            shown[f"{title}, per {unit}"] = rows[:_CALLBACKS] if title == "callback" else rows
    return shown


def cells(row: dict[str, Any]) -> list[str]:
    """Gives A, B, the change, the noise and the verdict. Lines and modules have no estimate of noise."""
    return [
        seconds(row["a_s"]),
        seconds(row["b_s"]),
        ("+" if row["change_s"] > 0 else "") + duration(row["change_s"]),
        seconds(row.get("noise_s")),
        row.get("verdict", "").replace("same", ""),
    ]


def _unit(stream: dict[str, Any]) -> str:
    return str(stream["work"]["unit"]) if stream["work"] else "step"


def _line(row: dict[str, Any]) -> str:
    return f"{PurePath(row['file']).name}:{row['line']} {row['source'] or row['function']}"


def _table(title: str, rows: Rows) -> list[str]:
    body = [[name, *cells(row)] for name, row in rows]
    return table([title, "A", "B", "change", "noise", ""], body, left=(0, 5))
