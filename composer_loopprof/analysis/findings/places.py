"""Gives a finding its line, from the stack samples of the time that it claims."""

import numpy as np

from ...phases import PHASES
from ..costs import Cost
from ..samples import Samples
from .base import Claim, SampledLine

# A line that has less of a finding's samples is not its cause.
_LEAST_SHARE = 0.25


def samples_in(cost: Cost) -> Samples:
    """Gives the samples of one part of a stream. A phase's leave out those of its callbacks."""
    samples, labels = cost.stream.stacks, cost.stream.record.labels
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


def line_of(claim: Claim) -> SampledLine | None:
    """Gives the line that most of a claim on one part was spent in, if one stands out."""
    if not (cost := claim.part) or not len(samples := samples_in(cost)):
        return None
    rows = ~cost.stream.is_start_up if claim.rows is None else claim.rows
    calm = np.zeros(len(rows), bool) if claim.calm_rows is None else claim.calm_rows
    scale = rows.sum() / max(calm.sum(), 1)
    measured_s = cost.seconds[rows].sum() - scale * cost.seconds[calm].sum()
    return line_of_excess(samples.in_rows(rows), samples.in_rows(calm), scale, float(measured_s))


def line_of_excess(slow: Samples, calm: Samples, scale: float, measured_s: float) -> SampledLine | None:
    """Gives the line with most of what `slow` has more than `scale` times `calm`, if one stands out."""
    usual = {(line.file, line.line): scale * line.seconds for line in calm.lines()}
    excess = [(line.seconds - usual.get((line.file, line.line), 0), line) for line in slow.lines()]
    if not excess:
        return None
    # Samples that are too few for the time that was measured name no line.
    whole_s = max(sum(max(seconds, 0) for seconds, _ in excess), measured_s / 2, 1e-9)
    seconds, line = max(excess, key=lambda pair: pair[0])
    return SampledLine(line, min(1.0, seconds / whole_s)) if seconds >= _LEAST_SHARE * whole_s else None
