"""Stragglers that only the traces show, since their delay lies in a phase in which the others wait."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...text import counted, duration, phase_name
from ...traces.digest import Digest
from ..collectives import Match, lateness_at_collectives
from ..patterns import LEAST_MEDIAN_S
from ..pipelines import is_pipelined
from ..ranks import name_ranks
from ..streams import Stream
from .base import Claim, Context, Finding, Side
from .stragglers import line_on_late_rank

# Of a step. Ranks on a CPU share cores with gloo's threads, and differ more by chance.
LATE_SHARE, LATE_SHARE_ON_CPU = 0.1, 0.25

ADVICE = "Check that rank's device for throttling or another process, and whether its batches are larger."


def late_at_collectives(context: Context) -> Iterator[Finding]:
    """Finds the ranks that come late to the collectives in three of four traced steps."""
    for stream in () if is_pipelined(context.all_streams) else context.streams:
        if matches := context.collectives.get(stream.name):
            yield from _late(context, stream, context.digests[stream.name], matches)
    if context.trace and (matches := context.collectives.get("")):
        yield from _late(context, None, context.trace, matches)


def _late(context: Context, stream: Stream | None, digest: Digest, matches: list[Match]) -> Iterator[Finding]:
    ranks, lateness = lateness_at_collectives(matches)
    steps = lateness.shape[1]
    late_s = np.nanquantile(lateness, 0.25, axis=1, method="higher" if steps > 3 else "lower")
    traced_step_s = digest.steps_s / digest.steps if digest.steps else 0.0
    share = LATE_SHARE if digest.gpu else LATE_SHARE_ON_CPU
    if stream:
        # What the timings compare is found in them, from many more steps.
        late_s = np.minimum(late_s - _late_in_timings_s(context, stream, ranks), stream.median_step_s)
        named = {finding.rank for finding in context.found if finding.stream is stream}
        late_s[[rank in named for rank in ranks]] = 0
        least_s = max(LEAST_MEDIAN_S, share * max(traced_step_s, stream.median_step_s))
    else:
        least_s = share * traced_step_s
    worst = int(late_s.argmax())
    seconds = float(late_s[worst]) * (stream.step_count if stream else steps)
    # One step of a run may be chance. Of plain traces, there may be no more.
    if not 0 < least_s <= late_s[worst] or (stream and (steps < 2 or not context.matters(seconds))):
        return
    culprits = [
        rank for rank, own in zip(ranks, late_s, strict=True) if own >= max(least_s, late_s[worst] / 2)
    ]
    rank = ranks[worst]
    name, phase = _longest_wait(matches, rank)
    evidence = (
        f"In {stream.name if stream else 'the traces'}, the other ranks wait for {name_ranks(culprits)}, "
        f"which {'is' if len(culprits) == 1 else 'are'} {duration(late_s[worst])} a step late for {name}"
        f"{f' in {phase_name(phase)}' if phase else ''}, judging by {counted(steps, 'traced step')}"
    )
    advice = f"{ADVICE} The report with --rank {rank} shows what it does meanwhile."
    title = f"The others wait for rank {rank}"
    # In a trace, a GPU that waits for another rank is busy, in a collective.
    claim = Claim(stream, seconds, side=Side.EITHER if stream else Side.GPU, within_s=math.inf)
    sampled = line_on_late_rank(context, stream, phase, rank, seconds) if stream else None
    yield Finding("straggler", title, phase or name, claim, evidence, advice, sampled=sampled, rank=rank)


def _late_in_timings_s(context: Context, stream: Stream, ranks: list[int]) -> np.ndarray:
    """By rank, its usual lateness in a traced step in the phases that timings compare."""
    peers = context.peers.get(stream.name)
    if not peers or not peers.is_disturbed.any():
        return np.zeros(len(ranks))
    total = np.nan_to_num(peers.rank_steps().lateness[:, peers.is_disturbed])
    by_rank = dict(zip(peers.ranks, np.median(total, axis=1), strict=True))
    return np.array([by_rank.get(rank, 0.0) for rank in ranks])


def _longest_wait(matches: list[Match], rank: int) -> tuple[str, str]:
    """The collective and the phase in which the others lose most by waiting for a rank."""
    lost_s: dict[tuple[str, str], float] = defaultdict(float)
    for match in (match for match in matches if rank in match.ranks):
        beyond = match.lost_s.mean(axis=0) - match.lost_s[match.ranks.index(rank)]
        for phase, seconds in zip(match.phases, beyond, strict=True):
            lost_s[match.name, phase] += seconds
    return max(lost_s, key=lost_s.__getitem__)
