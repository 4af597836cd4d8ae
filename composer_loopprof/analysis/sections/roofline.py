"""How near the GPU's work is to the card's limits: for a step, and for each costly operator and module."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from ...traces.digest import Digest
from ...traces.operator_calls import OperatorCalls, operator_calls
from ..peaks import Card, card_of
from ..report import Report, Roofline, RooflineRow, StreamReport, streams_in
from ..roofline import bound_of
from ..run import RunData
from ..tables import Column, Table

# Above this share of a limit, NVIDIA's guides call a kernel bound by it.
NEAR = 0.6
_LISTED = 25
_NO_MODULE = "(other)"


def add_roofline(report: Report, data: RunData) -> None:
    for name, digest in data.digests.items():
        report["streams"][name].update(roofline_of(digest, report["streams"][name].get("step_s")))


def roofline_of(digest: Digest, step_s: float | None = None) -> StreamReport:
    """Gives `roofline`, if there are kernels. `step_s` is the time of a step that was not traced."""
    if not (gpu := digest.gpu) or not digest.gpu_detail:
        return {}
    name, rows = digest.gpu_detail.device_name, digest.rows(operator_calls)
    card = card_of(name)
    result = Roofline(card=name, not_checked=None, shares=None, operators=[], modules=[])
    if rows is None:
        result["not_checked"] = "the run's traces are gone"
    elif digest.lacks_many_kernels:
        result["not_checked"] = "the trace lacks many kernels"
    elif not any(row.shapes for row in rows):
        result["not_checked"] = "the trace has no shapes for its kernels"
    elif not card:
        result["not_checked"] = (
            f"those of {name} are not known" if name else "the trace does not name the card"
        )
    else:
        whole_s = (step_s or 0) * digest.steps or digest.gpu_detail.own_work_s + gpu["idle_s"]
        result["shares"] = _shares(rows, card, whole_s)
        result["operators"] = _costliest(rows, card, lambda row: row.name)
        if any(row.module and row.stage != "optimizer" for row in rows):
            result["modules"] = _costliest(rows, card, _module)
    return {"roofline": result}


def _module(row: OperatorCalls) -> str:
    return "(optimizer)" if row.stage == "optimizer" else row.module or _NO_MODULE


def _shares(rows: list[OperatorCalls], card: Card, whole_s: float) -> dict[str, float]:
    seconds = dict.fromkeys(("compute", "memory", "far", "unknown"), 0.0)
    for row in rows:
        bound = bound_of(row, card)
        seconds["unknown" if not bound else bound.limit if bound.nearness >= NEAR else "far"] += row.seconds
    # Kernels on several streams, or a traced step with a large batch, may take longer than a step does.
    seconds["rest"] = max(0.0, whole_s - sum(seconds.values()))
    return {part: time / (sum(seconds.values()) or 1.0) for part, time in seconds.items()}


def _costliest(
    rows: list[OperatorCalls], card: Card, name_of: Callable[[OperatorCalls], str]
) -> list[RooflineRow]:
    groups = defaultdict(list)
    for row in rows:
        groups[name_of(row)].append(row)
    whole_s = sum(row.seconds for row in rows) or 1.0
    added_up = (_added_up(name, group, card, whole_s) for name, group in groups.items())
    return sorted(added_up, key=lambda row: -row["seconds"])[:_LISTED]


def _added_up(name: str, rows: list[OperatorCalls], card: Card, whole_s: float) -> RooflineRow:
    """The rate and the limit are those of the calls whose work is known, if they take most of the time."""
    seconds = sum(row.seconds for row in rows)
    known = [(row, bound) for row in rows if (bound := bound_of(row, card))]
    known_s = sum(row.seconds for row, _ in known)
    if 2 * known_s <= seconds:
        known = []
    by_limit: defaultdict[str, float] = defaultdict(float)
    for row, bound in known:
        by_limit[bound.limit] += row.seconds

    def per_second(amounts: Iterator[float]) -> float | None:
        return (sum(amounts) / known_s or None) if known else None

    return RooflineRow(
        name=name,
        count=sum(row.count for row in rows),
        seconds=seconds,
        share=seconds / whole_s,
        flops_per_s=per_second(row.flops for row, _ in known),
        limit=max(by_limit, key=by_limit.__getitem__, default=None),
        nearness=per_second(bound.least_s for _, bound in known),
    )


def at_the_limit(stream: StreamReport) -> str:
    """Says how much of a step is near the card's limits, or why that is not known. Empty without kernels."""
    if not (roofline := stream.get("roofline")):
        return ""
    if not (shares := roofline["shares"]):
        return f"How near the GPU's work is to the card's limits was not checked: {roofline['not_checked']}."
    whole = "an untraced step" if stream.get("step_s") else "a step" if stream["steps"] else "the trace"
    others = {
        "far": "runs well below them",
        "unknown": "could not be checked",
        "rest": "is idle time, communication or transfers",
    }
    rest = "".join(f"; {shares[part]:.0%} {text}" for part, text in others.items() if shares[part] >= 0.005)
    return (
        f"Of {whole}, {shares['compute'] + shares['memory']:.0%} runs near the card's limits "
        f"({shares['compute']:.0%} compute, {shares['memory']:.0%} memory){rest}."
    )


def roofline_tables(report: Report) -> Iterator[Table]:
    line = {"name": "name", "event": "limit", "count": "count", "total_s": "seconds", "share": "share"}
    for name, stream in streams_in(report):
        if not (roofline := stream.get("roofline")):
            continue
        for title, noun, rows, note in (
            ("Roofline", "operator", roofline["operators"], at_the_limit(stream)),
            ("Module roofline", "module", roofline["modules"], "A module's row is without its children."),
        ):
            columns = [
                Column(f"roofline by {noun}", "name"),
                Column("in traces", "seconds", "seconds"),
                Column("share", "share", "share"),
                Column("rate", "flops_per_s", "flops_per_s"),
                Column("limit", "limit"),
                Column("reached", "nearness", "share"),
            ]
            csv = {f"{noun}_roofline": {**line, "value": "nearness"}}
            if rows:
                yield Table(title, name, columns, rows, "seconds", csv, note)
