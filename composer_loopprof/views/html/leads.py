"""The ways from a finding to its evidence elsewhere on the page."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...analysis.findings.base import Finding
from ...analysis.report import Where
from ...phases import PHASES
from .steps import NamedSteps

# A lead has a `label`, and names a `table` and a row's `name`, a `step`, a `section` or a `rank`.
# One that names none of these is to the finding's phase.
Lead = dict[str, Any]

_GPU: list[Lead] = [
    {"label": "the GPU's timeline", "section": "timeline"},
    {"label": "its kernels", "table": "Kernels"},
]
_LIFETIME: list[Lead] = [{"label": "the job's life", "section": "lifetime"}]
_COUNTERS: list[Lead] = [{"label": "the counters under the steps", "section": "steps"}]
_COLLECTIVES: list[Lead] = [{"label": "the collectives", "section": "collectives"}]
_BY_KIND: dict[str, list[Lead]] = {
    **dict.fromkeys(("gpu_idle", "host_sync", "slow_copies", "full_precision"), _GPU),
    **dict.fromkeys(("slow_start", "lost_work"), _LIFETIME),
    **dict.fromkeys(("memory_growth", "cpu_starved"), _COUNTERS),
    "exposed_communication": _COLLECTIVES + _GPU,
    "straggler": [{"label": "the ranks", "section": "ranks"}, *_COLLECTIVES],
    "slowdown": [{"label": "the steps", "section": "steps"}],
    "small_operators": [{"label": "the operators", "table": "Operators"}],
    "recompiles": [{"label": "each compile", "table": "Compiles"}],
}


def phase_of(finding: Finding) -> str | None:
    if finding.cost:
        return finding.cost.phase
    return finding.subject if finding.subject in PHASES else None


def place_in_code(where: Where) -> str:
    return f"{where['file']}:{where['line']} in {where['function']}"


def leads_of(finding: Finding) -> Iterator[Lead]:
    """Yields the finding's leads. The page leaves out those that would lead to nothing."""
    cost, stream = finding.cost, finding.stream
    if finding.where:
        yield {"label": "the line", "table": "Lines", "name": place_in_code(finding.where)}
    if finding.module:
        yield {"label": f"module {finding.module}", "table": "Modules", "name": finding.module}
    if finding.rank is not None:
        yield {"label": f"rank {finding.rank}", "rank": finding.rank}
    if cost and cost.event is not None:
        yield {"label": cost.name, "table": "Callbacks", "name": cost.name}
    elif cost and cost.kind == "gc":
        yield {"label": cost.name, "table": "Markers", "name": cost.name}
    elif phase := phase_of(finding):
        yield {"label": f"phase {phase}"}
    yield from _BY_KIND.get(finding.kind, ())
    if stream and (row := _worst_row(finding)) is not None:
        what = "step" if stream.is_step[row] else "the pause at step"
        yield {"label": f"{what} {stream.numbers[row]:,}", "step": NamedSteps(stream).entry(row)}


def _worst_row(finding: Finding) -> int | None:
    """Finds the row in which the finding's part took longest, start-up aside."""
    cost, stream, rows = finding.cost, finding.stream, finding.rows
    if stream is None:
        return None
    if cost and not len(rows):
        rows = np.flatnonzero(~stream.is_start_up & (cost.seconds > 0))
    seconds = cost.seconds if cost and cost.stream is stream else stream.seconds
    return int(rows[seconds[rows].argmax()]) if len(rows) else None
