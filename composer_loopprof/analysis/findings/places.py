"""Gives a finding its line, from the stack samples of the time that it claims."""

from dataclasses import replace
from pathlib import PurePath

import numpy as np

from ...phases import PHASES
from ..costs import Cost
from ..samples import Line, Samples
from .base import Context, Finding

# A line that has less of a finding's samples is not its cause.
_LEAST_SHARE = 0.25
# A line that has this much of the data wait is a better first cure than more workers.
_MOST = 0.5
_START_WITH_THE_LINE = "Start with that line: make it cheaper, or do its work once ahead of training."
_WAITING_FOR_INPUT = (
    "That line waits and hardly computes, so more workers or threads than cores help, as does a local copy "
    "of the data."
)


def samples_in(cost: Cost) -> Samples:
    """Gives the samples of one part of a stream. A phase's leave out those of its callbacks."""
    samples, labels = cost.stream.samples, cost.stream.record.labels
    if cost.kind == "gc":
        return samples[samples.are_in_gc_collect()]
    if cost.phase not in PHASES:
        return samples[np.zeros(len(samples), bool)]
    samples = samples.in_phase(cost.phase)
    callbacks = [index for index, label in enumerate(labels) if label.kind == "callback"]
    if cost.kind == "callback":
        own = [index for index in callbacks if labels[index].name == cost.name]
        return samples[np.isin(samples.entries["label"], own)]
    return samples if cost.kind == "checkpoint" else samples[~np.isin(samples.entries["label"], callbacks)]


def with_place(finding: Finding, context: Context) -> Finding:
    """Adds the line that most of the finding's time was spent in, if one stands out."""
    if finding.where:
        return finding
    shares = _shares(finding, finding.cost) if finding.cost else _shares_on_late_rank(finding, context)
    if not shares or shares[0][0] < _LEAST_SHARE:
        return finding
    share, line = shares[0]
    remark = f" About {min(share, 1):.0%} of that is {describe(line)}."
    advice = finding.advice
    if finding.kind == "input_bound" and line.waits and (line.in_worker or line.is_users):
        advice += f" {_WAITING_FOR_INPUT}"
    elif finding.kind == "input_bound" and line.is_users and share >= _MOST:
        advice = f"{_START_WITH_THE_LINE} {advice}"
    return replace(finding, where=line.where, remarks=finding.remarks + remark, advice=advice)


def describe(line: Line) -> str:
    """Says where a line is and what it does, as in "at a.py:7 in f (`g(x)`), which waits in g"."""
    text = f"at {PurePath(line.file).name}:{line.line} in {line.function}"
    if line.source:
        text += f" (`{line.source}`)"
    if line.in_worker:
        text = f"in the loader's workers, {text}"
    # Of a compiled method, only the name is known.
    calls = f"the method {line.calls[1:]}()" if line.calls and line.calls.startswith(".") else line.calls
    if line.waiting_s is None:
        return f"{text}, which calls {calls}" if calls else text
    text += ", which waits" if line.waits else ", which computes"
    return f"{text} in {calls}" if calls else text


def _shares(finding: Finding, cost: Cost) -> list[tuple[float, Line]]:
    """Gives the lines with their share of what the finding claims of its part, largest first."""
    stream, samples = cost.stream, samples_in(cost)
    if not len(samples):
        return []
    numbers = np.arange(len(stream.rows))
    is_claimed, is_calm = ~stream.is_start_up, np.zeros(len(numbers), bool)
    if len(finding.rows):  # what these rows have more than the others
        is_claimed = np.isin(numbers, finding.rows)
        is_calm = stream.is_usual & ~is_claimed
    elif finding.kind == "slowdown":  # what the last steps have more than the first
        early, late = np.quantile(numbers[stream.is_usual], [0.3, 0.5])
        is_claimed, is_calm = stream.is_usual & (numbers >= late), stream.is_usual & (numbers <= early)
    elif cost.kind == "epoch_start":
        is_claimed = stream.is_first | ~stream.is_step
    elif cost.phase == "data":
        is_claimed = stream.is_usual

    scale = is_claimed.sum() / max(is_calm.sum(), 1)
    measured_s = cost.seconds[is_claimed].sum() - scale * cost.seconds[is_calm].sum()
    return _excess(samples.in_rows(is_claimed), samples.in_rows(is_calm), scale, float(measured_s))


def _shares_on_late_rank(finding: Finding, context: Context) -> list[tuple[float, Line]]:
    """Gives the lines in which a straggler spends more than the rank that is least late."""
    if finding.kind != "straggler" or finding.rank is None or finding.stream is None:
        return []
    name, phase = finding.stream.name, finding.subject
    peers = context.peers.get(name)
    if peers is None or phase not in peers.lateness:
        return []
    punctual = peers.ranks[int(peers.lateness[phase].sum(axis=1).argmin())]
    samples = [
        stream.samples.in_rows(~stream.is_start_up).in_phase(phase)
        for rank in (finding.rank, punctual)
        for stream in context.streams_of_rank(rank)
        if stream.name == name
    ]
    return _excess(samples[0], samples[1], 1.0, finding.seconds) if len(samples) == 2 else []


def _excess(slow: Samples, calm: Samples, scale: float, measured_s: float) -> list[tuple[float, Line]]:
    """Gives each line's share of what `slow` has more than `scale` times `calm`, largest first."""
    usual = {(line.file, line.line): scale * line.seconds for line in calm.lines()}
    excess = [(line.seconds - usual.get((line.file, line.line), 0), line) for line in slow.lines()]
    # Samples that are too few for the time that was measured name no line.
    whole_s = max(sum(max(seconds, 0) for seconds, _ in excess), measured_s / 2, 1e-9)
    return sorted(((seconds / whole_s, line) for seconds, line in excess), key=lambda pair: -pair[0])
