"""The ranks of a job, with like ones grouped so that the odd one stands out."""

from collections import defaultdict
from typing import Any

from ..analysis.status import BY_URGENCY, RankStatus
from ..text import counted, duration, printable, ranges
from .tables import paragraph, table

STACK_LINES = 12
MOST_STACKS = 5


def status_data(statuses: list[RankStatus]) -> dict[str, Any]:
    header = statuses[0].attempt.header
    ranks = [
        {
            "rank": status.attempt.header.rank,
            "node": status.attempt.header.node,
            "state": status.state,
            "stream": status.beat.stream or None,
            "step": status.beat.step if status.beat.stream else None,
            "span": status.beat.span or None,
            "span_s": status.beat.span_s if status.beat.span else None,
            "heartbeat_age_s": status.age_s,
            "stack": status.beat.stack if status.state != "running" else [],
        }
        for status in statuses
    ]
    return {"run": header.title or header.run_name, "world_size": header.world_size, "ranks": ranks}


def alike_ranks(ranks: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Groups the ranks that are at the same place. The most urgent come first, and of those the fewest."""
    alike = defaultdict(list)
    for rank in ranks:
        alike[rank["state"], rank["stream"], rank["span"], tuple(rank["stack"][-1:])].append(rank)
    return sorted(alike.values(), key=lambda group: (BY_URGENCY.index(group[0]["state"]), len(group)))


def render_status(data: dict[str, Any]) -> str:
    groups = alike_ranks(data["ranks"])
    lines = paragraph(f"Run {data['run']}, {counted(data['world_size'], 'rank')}")
    header = ["ranks", "state", "stream", "step", "in", "for", "last seen"]
    lines += table(header, list(map(_row, groups)), left=(0, 1, 2, 4))
    if absent := set(range(data["world_size"])) - {rank["rank"] for rank in data["ranks"]}:
        lines += paragraph(f"No record of: {ranges(absent)}", "  ", "  ")
    for group in [group for group in groups if group[0]["stack"]][:MOST_STACKS]:
        first = group[0]
        others = f" (and {len(group) - 1:,} more at the same line)" if len(group) > 1 else ""
        lines += ["", *paragraph(f"Rank {first['rank']} on {first['node']}{others}, innermost call last:")]
        lines += [f"  {printable(line)}" for line in first["stack"][-STACK_LINES:]]
    return "\n".join(lines)


def _row(group: list[dict[str, Any]]) -> list[str]:
    first = group[0]
    steps = sorted(rank["step"] for rank in group) if first["stream"] else ["-"]
    return [
        ranges(rank["rank"] for rank in group),
        first["state"],
        first["stream"] or "-",
        str(steps[0]) if steps[0] == steps[-1] else f"{steps[0]}-{steps[-1]}",
        first["span"] or "-",
        duration(max(rank["span_s"] for rank in group)) if first["span"] else "-",
        f"{duration(max(rank['heartbeat_age_s'] for rank in group))} ago",
    ]
