"""The rows that make the report's tables add up."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from ...analysis.report import CallRow, StreamReport, WorkRow
from ...text import counted
from ...traces.digest import Calls

# A smaller share of a total is what rounding leaves.
_ROUNDING = 1e-5


def with_the_rest(rows: Sequence[WorkRow], work: list[Calls], noun: str) -> list[dict[str, Any]]:
    """Adds one row for each phase's operators or kernels that the report does not list."""
    listed = {(row["phase"], row["name"]) for row in rows}
    unlisted = defaultdict(list)
    for one in work:
        if ((phase := one.place[0] or None), one.name) not in listed:
            unlisted[phase].append(one)
    rest = [
        {
            "name": counted(len({one.name for one in group}), f"other {noun}"),
            "phase": phase,
            "count": sum(one.count for one in group),
            "self_s": sum(one.self_s for one in group),
            "is_rest": True,
        }
        for phase, group in unlisted.items()
    ]
    return [*map(dict, rows), *sorted(rest, key=lambda row: -cast(float, row["self_s"]))]


def parts_of_other(stream: StreamReport) -> list[CallRow]:
    """Splits the host's time in `other` by the event that it follows. The last row may be for the rest."""
    if "other" not in stream["phases"]:
        return []
    whole_s = stream["phases"]["other"]["total_s"]
    rows: list[Any] = [{**row, "name": _readable(row["name"])} for row in stream["between_events"]]
    if (rest_s := whole_s - sum(row["total_s"] for row in rows)) > _ROUNDING * whole_s:
        name = "The rest of the trainer's loop" if rows else "Your loop, outside every phase and callback"
        rows.append({"name": name, "total_s": rest_s, "is_rest": True})
    return rows


def _readable(gap: str) -> str:
    event = gap.removeprefix("after ")
    return gap.capitalize() if event == gap else f"From {event} to the next event"
