"""A settled finding as the report's row: its rule's sentences, with its line and its gain.

One figure stands for one thing. The evidence gives times for one step or one event, and `seconds` is for the
whole run. A finding's size is given as one percentage: its gain, or its share if no gain is predicted.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from ...text import call_name, duration, line_name, phase_name
from ..ranks import OFTEN_WAITS
from ..report import FindingRow
from ..samples import Line
from .base import LEAST_SHARE, Context, Finding, Prediction
from .ledger import Entry

OTHER_RANKS = "This rank may only be waiting for another: `loopprof report` compares their records."


def finding_row(entry: Entry, prediction: Prediction | None, context: Context) -> FindingRow:
    finding = entry.finding
    expected_s = prediction.expected_step_s if prediction and _is_worth_it(prediction) else None
    share = _share(entry, context) if expected_s is None and not finding.is_fatal else ""
    evidence = [f"{finding.evidence}.", finding.remarks, _line(finding), *_overlap(entry), share]
    advice = [finding.advice, OTHER_RANKS * _may_only_wait(finding, context), _gain(prediction, context)]
    return FindingRow(
        kind=finding.kind,
        stream=finding.stream.name if finding.stream else None,
        subject=finding.subject,
        rank=finding.rank,
        seconds=float(entry.seconds),
        evidence=" ".join(filter(None, evidence)),
        advice=" ".join(filter(None, advice)),
        fix=finding.fix,
        where=finding.where,
        module=finding.module,
        expected_step_s=expected_s,
    )


def _share(entry: Entry, context: Context) -> str:
    whole_s = entry.finding.claim.whole_s or sum(stream.wall_s for stream in context.all_streams)
    whole = "the run" if not context.trace else "the traced steps" if context.trace.steps else "the trace"
    return (
        f"That puts {entry.seconds / whole_s:.0%} of {whole} at stake." if entry.seconds and whole_s else ""
    )


def _overlap(entry: Entry) -> Iterator[str]:
    finding = entry.finding
    for other in entry.joined:
        if other.finding.kind == finding.kind:
            yield also_in(other.finding.subject, other.own_s)
        elif stream := finding.stream:
            yield f"The line's other work adds {duration(other.own_s / stream.step_count)} a step."
    if (finding.claim.seconds or 0.0) - entry.own_s > LEAST_SHARE * entry.own_s:
        yield "Part of this time belongs to another finding, and is at stake only there."


def also_in(part: str, seconds: float) -> str:
    return f"The same happens in {phase_name(part)}, which adds {duration(seconds)} over the whole run."


def _line(finding: Finding) -> str:
    if not (sampled := finding.sampled):
        return ""
    line = sampled.line
    if sampled.share is None:  # a wait for the GPU may spin, and would look like computing
        call = "" if line.source else _activity(replace(line, waiting_s=None))
        return f"The line is {_place(line)}{call}."
    amount = "That time" if sampled.share > 0.95 else f"About {sampled.share:.0%} of that time"
    workers = "in the loader's workers, " * line.in_worker
    return f"{amount} is spent {workers}at {_place(line)}{_activity(line)}."


def _place(line: Line) -> str:
    """Says where a line is, as in "a.py:7 in f (`g(x)`)"."""
    name = line_name(PurePath(line.file).name, line.line, line.function)
    return f"{name} (`{line.source}`)" if line.source else name


def _activity(line: Line) -> str:
    """Says what a line does, as in ", which waits in g"."""
    call = call_name(line.calls or "")
    if line.waiting_s is None:
        return call and f", which calls {call}"
    return f", which {'waits' if line.waits else 'computes'}{call and f' in {call}'}"


def _may_only_wait(finding: Finding, context: Context) -> bool:
    """Tells whether it is about a phase in which ranks wait, on a rank that cannot be compared."""
    if not (part := finding.claim.part) or part.phase not in OFTEN_WAITS:
        return False
    return part.stream.record.header.world_size > 1 and part.stream.name not in context.peers


def _is_worth_it(prediction: Prediction) -> bool:
    return prediction.gain_s >= LEAST_SHARE * prediction.step_s


def _gain(prediction: Prediction | None, context: Context) -> str:
    if prediction is None:
        return ""
    if not _is_worth_it(prediction):
        limit = prediction.limit
        return f"This fix alone gains little, because {limit} sets the pace after it." if limit else ""
    gain, before = prediction.gain_s / prediction.step_s, duration(prediction.step_s)
    text = (
        f"Once fixed, expect a mean step of {duration(prediction.expected_step_s)}, which is {gain:.0%} less "
        f"than {f'an untraced one of about {before}' if context.trace else f'the present {before}'}."
    )
    return f"{text} After that, {prediction.limit} sets the pace." if prediction.limit else text
