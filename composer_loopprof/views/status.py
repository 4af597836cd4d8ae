"""The ranks of a job, with like ones grouped so that the odd one stands out."""

from collections import defaultdict
from typing import Any

from ..analysis.hang_words import ending_of
from ..analysis.hangs import Hang
from ..analysis.ranks import name_ranks
from ..analysis.status import BY_URGENCY, LIVE, RankStatus
from ..store.live import Bystander, Standstill
from ..text import counted, duration, printable, ranges
from .tables import paragraph, table

STACK_LINES = 12
MOST_STACKS = 5
# What fits on one screen beside the sentences about a wait.
_MOST_ROWS, _MOST_CULPRITS, _MOST_BYSTANDERS, _FEW_LINES = 6, 2, 4, 5


def status_data(statuses: list[RankStatus], wait: Hang | None = None) -> dict[str, Any]:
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
            **_stacks(status),
        }
        for status in statuses
    ]
    hang = wait.row if wait and wait.is_certain else None
    return {
        "run": header.title or header.run_name,
        "world_size": header.world_size,
        "hang": hang,
        "ranks": ranks,
    }


def _stacks(status: RankStatus) -> dict[str, Any]:
    if status.state == "running":
        return {"stack": [], "workers": [], "threads": []}
    still = status.beat.standstill or Standstill()
    return {
        "stack": status.beat.stack,
        "workers": [
            {**_named_stack(one), "idle": one.is_idle, "exit_code": one.exit_code} for one in still.workers
        ],
        "threads": list(map(_named_stack, still.threads)),
    }


def _named_stack(one: Bystander) -> dict[str, Any]:
    return {"name": one.name, "stack": one.stack}


def bystanders(rank: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """Gives a sentence and a stack for a rank's workers and other threads. Like ones are shown once."""
    alike = defaultdict(list)
    for one in (*rank["workers"], *rank["threads"]):
        if one.get("exit_code") is not None:
            state = f" {ending_of(one['exit_code'])}."
        elif one["stack"]:
            state = ", innermost call last:"
        else:
            state = " has nothing to do." if one.get("idle") else " has sent no stack."
        alike[state, tuple(one["stack"][-_FEW_LINES:])].append(one["name"])
    found = [
        (f"Its {names[0]}{f' (and {len(names) - 1:,} more)' if names[1:] else ''}{state}", list(stack))
        for (state, stack), names in alike.items()
    ]
    return sorted(found, key=lambda pair: pair[0].endswith("nothing to do."))[:_MOST_BYSTANDERS]


def alike_ranks(ranks: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Groups the ranks that are at the same place. The most urgent come first, and of those the fewest."""
    alike = defaultdict(list)
    for rank in ranks:
        alike[rank["state"], rank["stream"], rank["span"], tuple(rank["stack"][-1:])].append(rank)
    return sorted(alike.values(), key=lambda group: (BY_URGENCY.index(group[0]["state"]), len(group)))


def render_status(data: dict[str, Any], wait: Hang | None = None) -> str:
    culprits = set(wait.ranks) if wait and wait.blockage else set()
    causes = alike_ranks([rank for rank in data["ranks"] if rank["rank"] in culprits])
    groups = causes + alike_ranks([rank for rank in data["ranks"] if rank["rank"] not in culprits])
    lines = paragraph(f"Run {data['run']}, {counted(data['world_size'], 'rank')}")
    if wait:
        lines += paragraph(f"{_verdict(data['ranks'], wait)} {wait.text}".lstrip())
    header = ["ranks", "state", "stream", "step", "in", "for", "last seen"]
    lines += table(header, list(map(_row, groups[:_MOST_ROWS])), left=(0, 1, 2, 4))
    if rest := [rank["rank"] for group in groups[_MOST_ROWS:] for rank in group]:
        lines.append(f"  and {counted(len(rest), 'more rank')}, which --format json lists")
    if absent := set(range(data["world_size"])) - {rank["rank"] for rank in data["ranks"]}:
        lines += paragraph(f"No record of {name_ranks(sorted(absent))}", "  ", "  ")
    # The stacks of ranks that only wait say little, and on a GPU they are at some later sync.
    telling = _with_stacks(causes)[:_MOST_CULPRITS] or _with_stacks(groups)[: 1 if culprits else MOST_STACKS]
    for group in telling:
        lines += _stack_section(group)
    return "\n".join(lines)


def _verdict(ranks: list[dict[str, Any]], wait: Hang) -> str:
    if not wait.is_certain:
        return ""
    if any(rank["state"] in LIVE for rank in ranks):
        return "The job hangs."
    return "The job hung, and has ended." if wait.seconds else "The job has ended."


def _with_stacks(groups: list[list[dict[str, Any]]]) -> list[list[dict[str, Any]]]:
    return [group for group in groups if group[0]["stack"] or group[0]["workers"]]


def _stack_section(group: list[dict[str, Any]]) -> list[str]:
    first = group[0]
    others = f" (and {len(group) - 1:,} more at the same line)" if len(group) > 1 else ""
    order = ", innermost call last" if first["stack"] else ""
    title = f"Rank {first['rank']} on {first['node']}{others}{order}:"
    lines = [""]
    for sentence, stack in [(title, first["stack"][-STACK_LINES:]), *bystanders(first)]:
        lines += [*paragraph(sentence), *(f"  {printable(line)}" for line in stack)]
    return lines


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
