"""The text about a rollout: how its time divides into the model and the rest."""

from pathlib import PurePath

from ..analysis.report import StreamReport
from ..phases import ROLLOUT
from ..text import line_name
from .tables import paragraph

_LINES = 3
_LEAST_SHARE = 0.02


def rollout_lines(name: str, stream: StreamReport) -> list[str]:
    """Gives the split on the host's clock, with the largest lines of the rest."""
    phases = stream.get("phases", {})
    if name != ROLLOUT or "forward" not in phases:
        return []
    whole_s = sum(row["total_s"] for phase, row in phases.items() if phase != "profiler")
    model = phases["forward"]["total_s"] / (whole_s or 1)
    text = f"The model takes {model:.0%} of the rollouts, and the rest {1 - model:.0%}."
    rest = (row for row in stream.get("hot_lines", []) if row["phase"] != "forward")
    lines = [
        line_name(PurePath(row["file"]).name, row["line"], row["function"])
        + f" ({row['seconds'] / whole_s:.0%})"
        for row in rest
        if row["seconds"] >= _LEAST_SHARE * whole_s
    ]
    if lines:
        text += f" The largest lines of the rest are {', '.join(lines[:_LINES])}."
    return paragraph(text, "  ", "    ")
