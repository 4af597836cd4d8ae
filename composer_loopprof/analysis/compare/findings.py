"""Which findings are gone, which are new, which remain, and which the other run could not have shown."""

from collections.abc import Callable
from difflib import SequenceMatcher
from functools import cache
from typing import Any

from ..costs import costs_of
from ..findings.base import Finding
from ..report import FindingRow
from ..results import Analysis
from ..streams import Stream
from .changes import line_key, sampled_lines
from .looked_for import stream_of, why_not_checked

# Their subject is only the function or the marker around their line.
_ABOUT_A_LINE = ("slow_code", "small_operators")
_ABOUT_A_PART = ("input_bound", "slow_callback", "slow_checkpoint", "gc_pauses")
# A line or a part that keeps this much of its time is not fixed, even if it is now too small a share to list.
_KEPT = 0.75
_ALIKE_TEXT = 0.6


def compare_findings(before: Analysis, after: Analysis) -> dict[str, list[Any]]:
    a, b = (dict(zip(side.findings, side.report["findings"], strict=True)) for side in (before, after))
    matcher, matched = _Matcher(), set[Finding]()
    for is_same in matcher.tests:
        for first, second in ((first, second) for first in a for second in b):
            is_alike = (first.kind, a[first]["stream"]) == (second.kind, b[second]["stream"])
            if is_alike and matched.isdisjoint((first, second)) and is_same(first, second):
                matched |= {first, second}
    still: list[FindingRow] = [row for finding, row in b.items() if finding in matched]
    result: dict[str, list[Any]] = {"gone": [], "new": [], "still": still, "not_checked": []}
    for key, rows, own, other, label in (("gone", a, before, after, "B"), ("new", b, after, before, "A")):
        for finding, row in rows.items():
            if finding in matched:
                continue
            if reason := why_not_checked(finding, own, other):
                result["not_checked"].append({**row, "not_checked_in": label, "reason": f"{label} {reason}."})
            else:
                result["still" if matcher.costs_as_much(finding, other) else key].append(row)
    return result


class _Matcher:
    """Tells whether a finding of A and one of B, of the same kind and stream, are the same."""

    def __init__(self) -> None:
        self._lines: Callable[[Stream], dict[Any, Any]] = cache(sampled_lines)
        # From the surest to the loosest.
        self.tests = (self._is_unchanged, self._is_renamed, self._is_edited, self._is_in_other_kernels)

    def _is_unchanged(self, a: Finding, b: Finding) -> bool:
        if a.kind in _ABOUT_A_LINE and a.sampled and b.sampled:
            return line_key(a.sampled.line) == line_key(b.sampled.line)
        return a.subject == b.subject

    def _is_renamed(self, a: Finding, b: Finding) -> bool:
        """Tells whether they have the same line, and only its function or its callback has a new name."""
        if not (a.sampled and b.sampled and a.sampled.line.source):
            return False
        is_same_text = a.sampled.line.source == b.sampled.line.source
        return is_same_text and (a.kind not in _ABOUT_A_LINE or not self._line_s(a, b.stream))

    def _is_edited(self, a: Finding, b: Finding) -> bool:
        """Tells whether one line has become the other, or both are lines of the same slow stretch of code."""
        if a.subject != b.subject or not (a.sampled and b.sampled):
            return False
        in_b, in_a = self._line_s(a, b.stream), self._line_s(b, a.stream)
        if in_b or in_a:
            return bool(in_b and in_a)
        first, second = a.sampled.line, b.sampled.line
        likeness = SequenceMatcher(None, first.source or "", second.source or "").ratio()
        return first.line == second.line or likeness >= _ALIKE_TEXT

    def _is_in_other_kernels(self, a: Finding, b: Finding) -> bool:
        """A rule on a busy GPU takes its largest operator for the subject, and two may be about as large."""
        if not (a.claim.operators and b.claim.operators) or a.title != b.title:
            return False
        first, second = (
            (one.claim.seconds or 0.0) / (one.stream.step_count if one.stream else 1) for one in (a, b)
        )
        return 2 * min(first, second) > max(first, second)

    def _line_s(self, finding: Finding, stream: Stream | None) -> float:
        """Gives the seconds in a step of a stream that a finding's line takes."""
        if not (finding.sampled and stream):
            return 0.0
        return float(self._lines(stream).get(line_key(finding.sampled.line), (None, 0.0))[1])

    def costs_as_much(self, finding: Finding, other: Analysis) -> bool:
        """Tells whether what a finding is about takes as long in the run that does not list it."""
        part, stream = finding.claim.part, finding.stream and stream_of(other, finding.stream.name)
        if not (part and stream):
            return False
        if finding.kind in _ABOUT_A_LINE:
            return 0 < _KEPT * self._line_s(finding, part.stream) <= self._line_s(finding, stream)
        parts = costs_of(stream, other.digests[stream.name]) if finding.kind in _ABOUT_A_PART else []
        seconds = sum(one.total_s for one in parts if (one.kind, one.name) == (part.kind, part.name))
        return 0 < _KEPT * part.total_s / part.stream.step_count <= seconds / stream.step_count
