"""The text report's list of slow lines."""

from pathlib import PurePath

from ..analysis.report import HotLine, StreamReport
from ..text import call_name, duration, line_name
from .tables import paragraph, percent, table

_ROWS = 5
_LEAST_SHARE = 0.02


def hot_lines_section(stream: StreamReport) -> list[str]:
    """Lists the largest lines, each with its source and the call beneath it."""
    shown = [
        row
        for row in stream.get("hot_lines", [])[:_ROWS]
        if row["seconds"] >= _LEAST_SHARE * stream["wall_s"]
    ]
    if not shown:
        return []
    cells = [
        [
            line_name(PurePath(row["file"]).name, row["line"], row["function"]),
            f"{row['phase']} (workers)" if row["process"] == "worker" else row["phase"],
            duration(row["seconds"]),
            percent(row["seconds"] / stream["wall_s"]),
            "-" if row["waiting_s"] is None else f"{row['waiting_s'] / row['seconds']:.0%}",
        ]
        for row in shown
    ]
    header, *lines = table(["line (sampled)", "phase", "time", "share", "waiting"], cells, left=(0, 1))
    return [header, *(text for line, row in zip(lines, shown, strict=True) for text in (line, *_code(row)))]


def _code(row: HotLine) -> list[str]:
    parts = [row["source"], row["calls"] and f"-> {call_name(row['calls'])}"]
    return paragraph("  ".join(filter(None, parts)), "      ", "        ")
