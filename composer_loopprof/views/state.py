"""Whether the job is alive, in the words that lead the text report and the page."""

from dataclasses import dataclass

from ..analysis.report import ErrorRow
from ..analysis.status import RankStatus, job_state
from ..text import duration, line_name, printable, ranges
from .status import MOST_STACKS, STACK_LINES, alike_ranks, bystanders, status_data
from .tables import paragraph

_SENTENCES = {
    "running": "last seen {age} ago{at}",
    "stuck": "in {span} for {span_s}{at}",
    "silent": "no heartbeat for {age}{at}: the process holds the GIL, is suspended, or has lost its node",
    "gone": "the process has ended in mid-run, as when it is killed; last seen {age} ago{at}",
    "failed": "the loop was cut short {age} ago{at}",
    "finished": "the loop ran to its end",
}


@dataclass(frozen=True)
class Whereabouts:
    """Where some ranks are. The stack has its innermost call last."""

    sentence: str
    stack: list[str]


def error_sentence(error: ErrorRow, state: str | None) -> str:
    """Says what ended a job, and where."""
    what = {None: "An exception or an exit", "SystemExit": "An exit"}.get(error["type"], error["type"])
    if error["step"] is not None:
        when = f"in step {error['step']:,} of {error['stream']}, in the phase {error['phase']}"
    else:
        when = "after its loop" if state == "finished" else "outside its steps"
    line = error["where"]
    at = f", at {line_name(**line)}" if line else ""
    module = f" (module {error['module']})" if error["module"] else ""
    return f"{what} ended the job {when}{at}{module}."


def whereabouts(statuses: list[RankStatus], error: ErrorRow | None) -> list[Whereabouts]:
    """Describes the error, then each group of like ranks, the most urgent first. A well job is one group."""
    if not statuses:
        return []
    data = status_data(statuses)
    groups = alike_ranks(data["ranks"])
    if (state := job_state(statuses)) in ("running", "finished"):
        groups = [[rank for rank in data["ranks"] if rank["state"] == state]]
    found = [Whereabouts(error_sentence(error, state), [])] if error else []
    for group in groups[:MOST_STACKS]:
        first, numbers = group[0], [rank["rank"] for rank in group]
        sentence = _SENTENCES[first["state"]].format(
            span=first["span"],
            age=duration(first["heartbeat_age_s"]),
            span_s=duration(first["span_s"] or 0.0),
            at=f", at step {first['step']:,} of {first['stream']}" if first["stream"] else "",
        )
        if len(numbers) < data["world_size"]:
            sentence = f"{'ranks' if numbers[1:] else 'rank'} {ranges(numbers)}: {sentence}"
        found.append(Whereabouts(f"{sentence[0].upper()}{sentence[1:]}.", first["stack"][-STACK_LINES:]))
        found += [Whereabouts(*one) for one in bystanders(first)]
    return found


def state_section(statuses: list[RankStatus], error: ErrorRow | None) -> list[str]:
    """Gives the text report's lines."""
    lines: list[str] = []
    for group in whereabouts(statuses, error):
        lead = "" if lines else f"State: {job_state(statuses)}. "
        lines += paragraph(lead + group.sentence)
        lines += [f"  {printable(frame)}" for frame in group.stack]
    return lines
