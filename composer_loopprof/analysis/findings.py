"""Runs the rules, and leaves one finding for each cause: the most specific."""

from collections.abc import Iterator

import numpy as np

from ..words import PHASES
from . import advice, rules
from .costs import Cost, costs_of, split_epoch_starts
from .finding import Finding
from .operators import Digest
from .patterns import spikes_in
from .ranks import OFTEN_WAITS, Peers
from .stragglers import with_stragglers
from .streams import Stream

_LEAST_STEPS = 2


def findings(
    streams: list[Stream], digests: dict[str, list[Digest]], peers: dict[str, Peers]
) -> list[Finding]:
    """Largest first. `digests` and `peers` are by stream."""
    run_s = sum(stream.steady_s for stream in streams)
    streams = [stream for stream in streams if stream.step_count >= _LEAST_STEPS and stream.steady_s > 0]
    training = next(filter(_trains, streams), None)
    found: list[Finding | None] = []
    for stream in streams:
        own = _merged([finding for finding in _in_stream(stream, run_s) if finding])
        if stream.name in peers:
            own = with_stragglers(own, stream, peers[stream.name], run_s)
        elif stream.record.header.world_size > 1:
            for finding in own:
                if finding.phase in OFTEN_WAITS:
                    finding.advice += f" {advice.OTHER_RANKS}"
        explained_s = sum(finding.seconds for finding in own)
        found += own
        is_evaluation = training and not _trains(stream)
        if (
            is_evaluation
            and training
            and (evaluation := rules.slow_eval(stream, training, explained_s, run_s))
        ):
            found.append(evaluation)
        elif busy_s := _gpu_work_per_step(digests.get(stream.name, [])):
            found.append(rules.gpu_idle(stream, busy_s, explained_s, run_s))
    if streams:
        found.append(rules.memory_growth(streams))
    return sorted(filter(None, found), key=lambda finding: -finding.seconds)


def _trains(stream: Stream) -> bool:
    return stream.name == "train" or bool(stream.phases[:, PHASES.index("backward")].any())


def _gpu_work_per_step(digests: list[Digest]) -> float | None:
    digests = [digest for digest in digests if digest.get("gpu") and digest["steps"]]
    work = sum(digest["gpu"]["busy_s"] + digest["gpu"]["copy_s"] for digest in digests)
    return work / sum(digest["steps"] for digest in digests) if digests else None


def _in_stream(stream: Stream, run_s: float) -> Iterator[Finding | None]:
    collection, *costs = costs_of(stream)
    yield rules.gc_pauses(collection.seconds, stream, run_s)
    for cost in costs:
        if cost.phase == "checkpoint":
            yield rules.slow_checkpoint(cost, run_s)
            continue
        if cost.phase == "data" and cost.event is None:
            waits, cost = split_epoch_starts(cost)
            yield rules.epoch_start_stall(waits, stream, run_s)
        yield _most_specific(cost, run_s)


def _most_specific(cost: Cost, run_s: float) -> Finding | None:
    """The first that explains over half of what the largest does."""
    spikes = spikes_in(cost)
    candidates = [rules.slowdown(cost, run_s), rules.stalls(cost, spikes, run_s)]
    if cost.event is not None:
        candidates.append(rules.slow_callback(cost, spikes, run_s))
    elif cost.phase == "data":
        candidates.append(rules.input_bound(cost, spikes, run_s))
    found = list(filter(None, candidates))
    return next((one for one in found if all(2 * one.seconds > other.seconds for other in found)), None)


def _merged(found: list[Finding]) -> list[Finding]:
    """Parts that stall in the same steps, or grow together, have one cause: a long batch slows them all."""
    kept: list[Finding] = []
    for finding in sorted(found, key=lambda finding: -finding.seconds):
        if larger := next((other for other in kept if _go_together(other, finding)), None):
            larger.absorb(finding)
        else:
            kept.append(finding)
    return kept


def _go_together(one: Finding, other: Finding) -> bool:
    if one.kind == other.kind == "stalls":
        return bool(np.isin(other.rows, one.rows).mean() > 0.5)
    return one.kind == other.kind == "slowdown" and one.phase != other.phase
