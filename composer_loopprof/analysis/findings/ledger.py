"""The one place that settles overlap: no second of a run is claimed twice, and one cause gives one finding.

Claims are entered in the order of their rules. Each is taken to contain the earlier ones in the same place,
and keeps what they have left. None can take more than a part, or a stream, has left.
"""

from dataclasses import dataclass, field
from math import prod

from ..costs import Cost
from ..streams import Stream
from .base import Claim, Finding, Side


@dataclass(eq=False)
class Entry:
    """A finding with the seconds that it keeps in each part. Those under None lie anywhere in its stream."""

    finding: Finding
    charges: dict[Cost | None, float]
    # Other findings that have the same cause, and that this one speaks for.
    joined: list["Entry"] = field(default_factory=list)

    @property
    def own_s(self) -> float:
        return sum(self.charges.values())

    @property
    def seconds(self) -> float:
        return self.own_s + sum(other.own_s for other in self.joined)


def settle(findings: list[Finding]) -> list[Entry]:
    """Gives the findings that remain, in their order."""
    entered: list[Entry] = []
    reported: list[Entry] = []
    for at, finding in enumerate(findings):
        if any(_is_small_part_of(finding, later) for later in findings[at + 1 :]):
            continue
        claim, earlier = finding.claim, [one for one in entered if one.finding.stream is finding.stream]
        entry = Entry(finding, _charges(finding, earlier))
        host = next((one for one in reported if _is_same_line(one.finding, finding)), None)
        least_s = (claim.seconds or 0.0) / 2 if claim.least_s is None else claim.least_s
        if host and entry.own_s:
            host.joined.append(entry)
        elif entry.own_s >= least_s and not (host and claim.seconds):
            reported.append(entry)
        else:
            continue
        entered.append(entry)
    return _join_those_in_same_rows(reported)


def _charges(finding: Finding, earlier: list[Entry]) -> dict[Cost | None, float]:
    claim, charges = finding.claim, {}
    for part, seconds in claim.by_part().items():
        if claim.operators:
            seconds *= _left_of_operators(claim, [one.finding.claim for one in earlier])
        else:
            within_s = seconds / claim.share if claim.within_s is None else claim.within_s
            taken_s = sum(_taken_s(one, finding, part) for one in earlier)
            seconds = min(seconds, claim.share * (within_s - taken_s))
        if part:
            seconds = min(seconds, part.measured_s - sum(one.charges.get(part, 0.0) for one in earlier))
        charges[part] = max(0.0, seconds)
    left_s = max(0.0, _measured_s(claim.stream) - sum(one.own_s for one in earlier))
    scale = min(1.0, left_s / max(sum(charges.values()), 1e-12))
    return {part: scale * seconds for part, seconds in charges.items()}


def _left_of_operators(claim: Claim, earlier: list[Claim]) -> float:
    """Gives the share of a claim on a GPU's calls that is left. Each fix saves its share of what remains."""
    # A claim on a share of all the GPU's work, as padding's is, has that share of each call.
    everywhere = prod(1 - one.share for one in earlier if one.side is Side.GPU and one.share < 1)
    savings = {row: share * row.seconds for row, share in claim.operators.items()}
    left_s = sum(
        seconds * prod(1 - one.operators.get(row, 0.0) for one in earlier) for row, seconds in savings.items()
    )
    return everywhere * left_s / sum(savings.values())


def _taken_s(earlier: Entry, finding: Finding, part: Cost | None) -> float:
    """Gives the seconds of an earlier entry that a claim on this part may count again."""
    first, second = earlier.finding, finding
    if first.claim.is_one_line and second.claim.is_one_line and first.where != second.where:
        return 0.0
    if part is None:
        return earlier.own_s if first.claim.side & second.claim.side else 0.0
    is_here_too = part is second.claim.part and _is_same_line(first, second)
    return earlier.charges.get(part, 0.0) + is_here_too * earlier.charges.get(None, 0.0)


def _measured_s(stream: Stream | None) -> float:
    return float(stream.without_profiler.sum()) if stream else float("inf")


def _is_same_line(earlier: Finding, later: Finding) -> bool:
    """Tells whether a finding about one line has named the line of a later one about a part."""
    is_alike = earlier.where is not None and earlier.where == later.where and earlier.stream is later.stream
    return is_alike and earlier.claim.is_one_line and later.claim.part is not None


def _is_small_part_of(finding: Finding, later: Finding) -> bool:
    """Tells whether a wider finding in the same place is over twice as large. Its fix then covers both."""
    small, large = finding.claim, later.claim
    if small.side is Side.NEITHER or 2 * (small.seconds or 0.0) >= (large.seconds or 0.0):
        return False
    are_two_lines = small.is_one_line and large.is_one_line
    return _is_same_line(finding, later) or (
        bool(small.part) and small.part is large.part and not are_two_lines
    )


def _join_those_in_same_rows(entries: list[Entry]) -> list[Entry]:
    """Joins parts that stall in the same steps, or grow together: one long batch slows them all."""
    kept: list[Entry] = []
    for entry in sorted(entries, key=lambda entry: -entry.seconds):
        if larger := next((one for one in kept if _go_together(one.finding, entry.finding)), None):
            larger.joined += [entry, *entry.joined]
        else:
            kept.append(entry)
    return [entry for entry in entries if entry in kept]


def _go_together(one: Finding, other: Finding) -> bool:
    larger, smaller = one.claim, other.claim
    if (one.kind, one.stream) != (other.kind, other.stream) or one.subject == other.subject:
        return False
    if larger.calm_rows is None or larger.rows is None or smaller.rows is None:
        return False
    return bool(larger.rows[smaller.rows].mean() > 0.5)
