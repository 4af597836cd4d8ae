"""Which rank of each run a stream is compared on.

Where ranks wait for each other, a change on one shows on all the others, in the phase in which they wait.
Only the rank whose own work changed has the cause.
"""

from collections.abc import Sequence

import numpy as np

from ..collectives import lateness_at_collectives
from ..findings.base import LEAST_SHARE
from ..ranks import Pace
from ..results import Analysis

TRACE = "trace"  # the name of the one stream of plain traces


def shown_rank(analysis: Analysis) -> int:
    return (analysis.report["run"] or analysis.report["trace"])["rank"]


def paces_of(analysis: Analysis, stream: str) -> dict[int, Pace]:
    """Gives each rank's pace. It is empty for a run with one rank."""
    if not (traces := analysis.traces):
        return analysis.ranks[stream].paces if stream in analysis.ranks else {}
    late_s = {}
    if traces.collectives:
        ranks, lateness = lateness_at_collectives(traces.collectives)
        late_s = dict(zip(ranks, np.nanmean(lateness, axis=1).tolist(), strict=True))
    lengths = {rank: step_lengths_of(analysis, rank) for rank in traces.ranks}
    paces = {rank: Pace(float(np.mean(own)), late_s.get(rank, 0.0)) for rank, own in lengths.items() if own}
    return paces if len(paces) > 1 else {}


def step_lengths_of(analysis: Analysis, rank: int) -> list[float]:
    files = analysis.traces.files if analysis.traces else []
    return [seconds for own, file in files if own == rank for seconds in file.step_lengths]


def ranks_to_compare(sides: Sequence[Analysis], stream: str) -> list[int]:
    """Gives a rank for each run. Of those that set the pace in both, it is the one whose lateness changed."""
    a, b = paces = [paces_of(side, stream) for side in sides]
    slowest = [_slowest(own) or [shown_rank(side)] for own, side in zip(paces, sides, strict=True)]
    if not (common := sorted({*slowest[0]} & {*slowest[1]})):
        return [ranks[0] for ranks in slowest]
    if not (a and b):
        return [common[0]] * 2
    changes = {rank: abs(b[rank].late_s - a[rank].late_s) for rank in common}
    rank = max(common, key=changes.__getitem__)
    if changes[rank] < LEAST_SHARE * min(a[rank].step_s, b[rank].step_s):
        # Only traces show a rank that is late in backward.
        first, second = ({one.rank for one in side.findings if one.kind == "straggler"} for side in sides)
        rank = min(common, key=lambda one: (one not in first ^ second, one != shown_rank(sides[1])))
    return [rank, rank]


def _slowest(paces: dict[int, Pace]) -> list[int]:
    """Gives the ranks with the longest steps. Those are all, if they wait for each other."""
    longest_s = max((pace.step_s for pace in paces.values()), default=0.0)
    return [rank for rank, pace in paces.items() if pace.step_s >= (1 - LEAST_SHARE) * longest_s]
