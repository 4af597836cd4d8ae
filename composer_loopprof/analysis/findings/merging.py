"""One cause, one finding: no second of a run is claimed twice."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...text import duration
from ..ranks import OFTEN_WAITS
from ..streams import Stream
from .base import LEAST_S, LEAST_SHARE, Context, Finding

OTHER_RANKS = "This rank may only be waiting for another: `loopprof report` compares their records."


def one_per_cause(candidates: list[Finding], context: Context) -> list[Finding]:
    """Settles what each finding may claim. `candidates` are in the order of their rules."""
    found = [finding for finding in candidates if finding.stream is None]
    for stream in context.streams:
        own = [finding for finding in candidates if finding.stream is stream]
        of_parts = _merged([finding for finding in own if finding.cost and _is_most_specific(finding, own)])
        others = [finding for finding in own if not finding.cost]
        if stream.record.header.world_size > 1 and stream.name not in context.peers:
            of_parts = list(map(_with_doubt, of_parts))
        found += _within(stream, [*_without_echoes(of_parts, others), *others])
    return found


def _is_most_specific(finding: Finding, candidates: list[Finding]) -> bool:
    """Whether it is its part's first finding that explains over half of what the largest does."""
    rivals = [other for other in candidates if other.cost is finding.cost]
    largest_s = max(rival.seconds for rival in rivals)
    first = next(rival for rival in rivals if 2 * rival.seconds >= largest_s)
    return finding is first or finding.kind == first.kind == "slow_code"  # its lines share no sample


def _merged(found: list[Finding]) -> list[Finding]:
    """Joins parts that stall in the same steps, or grow together: a long batch slows them all."""
    kept: list[Finding] = []
    for finding in sorted(found, key=lambda finding: -finding.seconds):
        if larger := next((other for other in kept if _go_together(other, finding)), None):
            kept[kept.index(larger)] = larger.including(finding)
        else:
            kept.append(finding)
    return kept


def _go_together(one: Finding, other: Finding) -> bool:
    if one.kind == other.kind == "stalls":
        return bool(np.isin(other.rows, one.rows).mean() > 0.5)
    return one.kind == other.kind == "slowdown" and one.subject != other.subject


def _with_doubt(finding: Finding) -> Finding:
    """Adds that the time may be spent waiting, for a rank that cannot be compared with the others."""
    may_wait = finding.cost and finding.cost.phase in OFTEN_WAITS
    return replace(finding, advice=f"{finding.advice} {OTHER_RANKS}") if may_wait else finding


def _without_echoes(found: list[Finding], causes: list[Finding]) -> Iterator[Finding]:
    """Takes from each finding what only echoes one of the causes, and drops it if that is half."""
    for finding in found:
        echo_s = sum(cause.echo_s(finding.cost) for cause in causes if cause.echo_s and finding.cost)
        if 2 * echo_s <= finding.seconds:
            remarks = finding.remarks
            if echo_s > LEAST_SHARE * finding.seconds:
                remarks += f" That leaves out {duration(echo_s)}, which another finding explains."
            yield replace(finding, seconds=finding.seconds - echo_s, remarks=remarks)


def _within(stream: Stream, found: list[Finding]) -> Iterator[Finding]:
    """Gives each finding at most what the earlier ones have left of the stream's time."""
    left_s = float(stream.without_profiler.sum())
    for finding in found:
        seconds = min(finding.seconds, left_s)
        if seconds == finding.seconds or seconds >= LEAST_S:
            left_s -= seconds
            yield replace(finding, seconds=seconds)
