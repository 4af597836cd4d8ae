"""Tables of the rows that one finding rests on. Each has the figure that the finding names."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...analysis.cpu import cpu_use
from ...analysis.findings.base import Claim, Finding
from ...analysis.findings.gpu.autotuning import searches
from ...analysis.findings.gpu.waits import waits_for_the_gpu
from ...analysis.findings.slowdown import growth_curve
from ...analysis.tables import Column
from ...store.schema import GRAPH_BREAK
from ...text import counted
from ...traces.digest import Digest
from .steps import NamedSteps

# Like a `Table` of the report, with a last row of totals.
OwnTable = dict[str, Any]

_LONGEST_STEPS = 9
_LEVELS = 10


def _table(
    title: str, note: str, columns: Sequence[Column], rows: list[Any], total: dict[str, Any] | None = None
) -> OwnTable | None:
    table = {"title": title, "note": note, "columns": columns, "rows": rows, "total": total}
    return (
        {**table, "rank_by": "seconds" if rows and "seconds" in rows[0] else columns[0].key} if rows else None
    )


def _traced(
    title: str, note: str, digest: Digest, texts: Sequence[str], calls: Iterable[tuple[Any, ...]]
) -> OwnTable | None:
    """Makes a table of calls in a step. A call is its `texts`, then its count and seconds in all steps."""
    steps, unit = digest.steps or 1, " a step" * bool(digest.steps)
    rows = [
        {**{key: text or None for key, text in zip(texts, cells, strict=True)}, "count": count / steps}
        | {"seconds": seconds / steps}
        for *cells, count, seconds in calls
    ]
    first, *others = (Column(key, key) for key in texts if any(row[key] for row in rows) or key == texts[0])
    columns = [first, Column(f"time{unit}", "seconds", "seconds"), Column(f"calls{unit}", "count", "count")]
    total = {texts[0]: "All", **{key: sum(row[key] for row in rows) for key in ("count", "seconds")}}
    return _table(title, note, [*columns, *others], rows, total)


def calls_table(finding: Finding, digest: Digest) -> OwnTable | None:
    """Lists the calls on a GPU that a change would speed up."""
    calls = (
        (row.name, row.module, row.stage, _shapes(row.shapes), row.line, row.count, row.seconds)
        for row in finding.claim.operators
    )
    note = f"{finding.title}: the GPU's time in the calls that a fix speeds up"
    return _traced("Its calls", note, digest, ("operator", "module", "stage", "inputs", "line"), calls)


def _shapes(shapes: Iterable[Iterable[int]]) -> str:
    return ", ".join(filter(None, ("x".join(map(str, shape)) for shape in shapes)))


def copies_table(digest: Digest) -> OwnTable | None:
    if not (detail := digest.gpu_detail):
        return None
    sources = detail.sources.get("copies", [])
    calls = [(one.name, one.region, one.module, one.frame, one.count, one.seconds) for one in sources]
    note = "The largest sources of pageable and blocking copies, with the time in which no kernel hides them"
    table = _traced("Copies", note, digest, ("operator", "in", "module", "line"), calls)
    total = {"operator": "All", "seconds": detail.exposed_copying_s / (digest.steps or 1)}
    return table and {**table, "total": total}


def waits_table(digest: Digest) -> OwnTable | None:
    rows = digest.rows(waits_for_the_gpu) or []
    calls = ((row.name, row.phase, row.module, row.frame, row.count, row.seconds) for row in rows)
    note = "Calls that wait for the GPU, with the host's time in them once the GPU has finished earlier work"
    return _traced("Waits", note, digest, ("call", "in", "module", "line"), calls)


def searches_table(digest: Digest) -> OwnTable | None:
    calls = ((row.name, row.module, row.line, row.count, row.seconds) for row in digest.rows(searches) or [])
    note = "Convolutions in which cuDNN searches for a kernel, with the host's time under tracing"
    return _traced("Searches", note, digest, ("operator", "module", "line"), calls)


def breaks_table(finding: Finding) -> OwnTable | None:
    stream = finding.stream
    events = [one.details for one in stream.record.events if one.kind == GRAPH_BREAK] if stream else []
    own = (one for one in events if stream and one["stream"] == stream.name)
    reasons = {"{}:{} in {}".format(*one["place"]): one["reason"] for one in own}
    rows = [{"line": line, "reason": reason} for line, reason in reasons.items()]
    columns = [Column("line", "line"), Column("reason", "reason")]
    return _table("Graph breaks", "The lines at which torch.compile ends its graph", columns, rows)


def cpu_table(finding: Finding) -> OwnTable | None:
    if not (use := finding.stream and cpu_use(finding.stream)):
        return None
    users = {"The loop": use.loop, "Other threads": use.threads, "The loader's workers": use.workers}
    rows = [
        {"who": who, "runs": one.running, "waits": one.waiting} for who, one in users.items() if one.asked
    ]
    rows += [{"who": "Other processes", "runs": use.others, "waits": None}] * bool(use.others)
    columns = [
        Column("who", "who"),
        Column("runs", "runs", "share"),
        Column("waits for a core", "waits", "share"),
    ]
    return _table("The CPU", "Shares of one core's time, so 200% is two cores", columns, rows)


def growth_table(finding: Finding) -> OwnTable | None:
    """Follows a part of the step that gets slower through the run."""
    claim = finding.claim
    if not (cost := claim.part) or not (claimed_rows(claim) & cost.stream.is_step).any():
        return None  # what grows is a pause between the steps
    places, levels = growth_curve(cost)
    shown = np.unique(np.linspace(0, len(levels) - 1, _LEVELS).round().astype(int))
    rows = [{"when": f"After {counted(int(places[at]), 'step')}", "seconds": levels[at]} for at in shown]
    rows[0]["when"] = "At the start"
    columns = [Column("when", "when"), Column(f"time in {cost.name}", "seconds", "seconds")]
    note = "Medians of the steps around each point. Start-up hides the first level, so that is an estimate"
    return _table("Its growth", note, columns, rows)


def claimed_rows(claim: Claim) -> np.ndarray:
    """Gives the mask of the rows that a claim on a stream holds in, start-up aside."""
    assert claim.stream
    return ~claim.stream.is_start_up if claim.rows is None else ~claim.stream.is_start_up & claim.rows


def steps_table(finding: Finding, named: NamedSteps | None) -> OwnTable | None:
    """Sets the time of the finding's part in a usual step against that in the steps where it was longest."""
    if not (cost := finding.claim.part) or not named:
        return None
    stream, is_claimed = cost.stream, claimed_rows(finding.claim)
    # Stalls are set against the other steps. The time of other findings lies in all of them.
    is_calm = stream.is_usual if finding.claim.calm_rows is None else finding.claim.calm_rows
    claimed = np.flatnonzero(is_claimed & (cost.seconds > 0))
    rows = [
        {
            "when": f"Step {stream.numbers[row]:,}" if stream.is_step[row] else "A pause between steps",
            "seconds": cost.seconds[row],
            "whole_s": stream.times.seconds[row],
            "step": stream.numbers[row],
            "timeline": named.key_of(int(row)),
        }
        for row in claimed[np.argsort(-cost.seconds[claimed])[:_LONGEST_STEPS]]
    ]
    total = None
    if is_calm.any():
        means = (float(one[is_calm].mean(dtype=np.float64)) for one in (cost.seconds, stream.times.seconds))
        total = dict(zip(("seconds", "whole_s"), means, strict=True))
        total["when"] = f"Mean of {is_calm.sum():,} usual steps"  # type: ignore[assignment]
    columns = [
        Column("when", "when"),
        Column(f"time in {cost.name}", "seconds", "seconds"),
        Column("whole step", "whole_s", "seconds"),
        Column("timeline", "step", "step"),
    ]
    note = f"{finding.title}: the longest steps. Usual steps are those after start-up that were not traced"
    return _table("Its steps", note, columns, rows, total)
