"""The ranks that the others wait for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...text import counted, duration, phase_name
from ..costs import Cost
from ..patterns import LEAST_MEDIAN_S, LEAST_REPEATED_S, LEAST_SINGLE_S, LONG_RUN_S
from ..pipelines import is_pipelined
from ..ranks import OFTEN_WAITS, Peers, name_ranks
from ..streams import Stream
from .base import LEAST_SHARE, Claim, Context, Finding, SampledLine, Side
from .places import line_of_excess
from .wording import also_in

# A rank is steadily late if it is so in three of four steps, through one of these stretches of the run.
_STRETCHES, _STRETCH_STEPS = 10, 50

MOVING_LATENESS = (
    "No one rank is at fault. Even out the work: batch by length or size, and let all ranks collect garbage "
    "and log in the same steps."
)


@dataclass
class _Delay:
    """What lateness in one phase costs, and whose it is."""

    phase: str
    seconds: float
    # Positions among the ranks. Empty if the lateness moves.
    culprits: np.ndarray
    # Ranks by usual steps: the lateness that counts.
    late: np.ndarray


def straggler(context: Context) -> Iterator[Finding]:
    """Finds the ranks or the node that the others wait for, or lateness that moves between ranks."""
    if is_pipelined(context.all_streams):
        return
    for peers in (context.peers[stream.name] for stream in context.streams if stream.name in context.peers):
        delays = list(filter(None, (_in_phase(context, peers, phase) for phase in peers.lateness)))
        if not delays:
            continue
        # Ranks that are late in the same step delay it only once.
        overlap = _latest_s(np.sum([one.late for one in delays], axis=0)) / sum(
            _latest_s(one.late) for one in delays
        )
        by_culprits: dict[tuple[int, ...], list[_Delay]] = {}
        for delay in sorted(delays, key=lambda delay: -delay.seconds):
            delay.seconds = overlap * min(delay.seconds, _latest_s(peers.lateness[delay.phase]))
            by_culprits.setdefault(tuple(delay.culprits), []).append(delay)
        for largest, *others in by_culprits.values():
            seconds = largest.seconds + sum(other.seconds for other in others)
            spread = _spread(context, peers, largest, seconds)
            claim = Claim(peers.stream, seconds, None, spread, Side.EITHER, within_s=math.inf)
            remarks = [also_in(one.phase, one.seconds) for one in others]
            if peers.is_cut:
                remarks.append(f"Steps before {peers.stream.numbers[peers.rows[0]]:,} were not compared.")
            if len(largest.culprits):
                yield _named(context, peers, largest, claim, " ".join(remarks))
            else:
                yield _moving(peers, largest, claim, " ".join(remarks))


def _latest_s(late: np.ndarray) -> float:
    """Sums the lateness of each step's latest rank."""
    return float(late.max(axis=0).sum(dtype=np.float64))


def _in_phase(context: Context, peers: Peers, phase: str) -> _Delay | None:
    """Looks for ranks that are steadily late, then for long delays in one place, then for ones that move."""
    late = peers.lateness[phase][:, peers.is_usual]
    level, step = float(np.median(peers.level(phase)[peers.is_usual])), peers.stream.median_step_s
    scale = len(peers.rows) / late.shape[1]  # from the usual steps to all
    # Ranks that share busy cores differ by much for a while, so a short run must show more.
    is_long = context.run_s >= LONG_RUN_S
    share = LEAST_SHARE if is_long else 2 * LEAST_SHARE

    steady = _steady(late, max(LEAST_MEDIAN_S, (0.05 if is_long else 0.4) * level))
    seconds, by_rank = _latest_s(steady) * scale, steady.sum(axis=1)
    if context.matters(seconds, share):
        return _Delay(phase, seconds, np.flatnonzero(by_rank >= by_rank.max() / 10), steady)

    bursts = np.where(late >= max(LEAST_REPEATED_S, (0.1 if is_long else 2) * level, 0.1 * step), late, 0)
    by_step, by_rank = bursts.max(axis=0), bursts.sum(axis=1, dtype=np.float64)
    is_repeated = np.count_nonzero(by_step) >= 4
    if not is_repeated and by_step.max() < max(LEAST_SINGLE_S, 3 * step):
        return None
    culprits = np.flatnonzero(by_rank >= by_rank.max() / 3)
    is_one_place = len(culprits) == 1 or _node_of(peers, culprits) is not None
    if is_one_place and by_rank[culprits].sum() >= 0.8 * by_rank.sum():
        seconds = _latest_s(bursts[culprits]) * (scale if is_repeated else 1)
        return _Delay(phase, seconds, culprits, bursts) if context.matters(seconds, share) else None

    seconds = _latest_s(bursts) * scale
    is_real = is_repeated and context.matters(seconds, 2 * share)
    return _Delay(phase, seconds, np.zeros(0, int), bursts) if is_real else None


def _steady(late: np.ndarray, least: float) -> np.ndarray:
    """The lateness in those stretches where a rank is late in most steps: trouble may begin in mid-run."""
    stretches = np.array_split(late, np.clip(late.shape[1] // _STRETCH_STEPS, 1, _STRETCHES), axis=1)
    return np.hstack([part * (np.quantile(part, 0.25, axis=1, keepdims=True) >= least) for part in stretches])


def _node_of(peers: Peers, culprits: np.ndarray) -> str | None:
    """The node that holds them all, if they are most of its ranks and it is not the only one."""
    node = peers.nodes[culprits[0]]
    size = peers.nodes.count(node)
    is_whole = all(peers.nodes[index] == node for index in culprits) and 2 * len(culprits) > size
    return node if is_whole and 1 < size < len(peers.nodes) else None


def _moving(peers: Peers, delay: _Delay, claim: Claim, remarks: str) -> Finding:
    stream, by_step = peers.stream, delay.late.max(axis=0)
    evidence = (
        f"In {stream.name}, the lateness moves between ranks: in {np.mean(by_step > 0):.0%} of the steps, "
        f"one of {delay.late.any(axis=1).sum():,} ranks is about {duration(np.median(by_step[by_step > 0]))} "
        f"late in {phase_name(delay.phase)}, and the others wait"
    )
    title = "Ranks wait for each other"
    return Finding("straggler", title, delay.phase, claim, evidence, MOVING_LATENESS, remarks)


def _named(context: Context, peers: Peers, delay: _Delay, claim: Claim, remarks: str) -> Finding:
    stream, phase, culprits = peers.stream, delay.phase, delay.culprits
    worst = culprits[delay.late[culprits].sum(axis=1).argmax()]
    rank, listed = peers.ranks[worst], name_ranks([peers.ranks[index] for index in culprits])
    if node := _node_of(peers, culprits):
        who = f"node {node} ({listed}), which is"
    elif len(culprits) > 1:
        who = f"{listed}, which are"
    else:
        who = f"{listed} (on {peers.nodes[worst]}), which is"
    late = delay.late[worst]
    evidence = (
        f"In {stream.name}, the other ranks wait for {who} {duration(np.median(late[late > 0]))} late in "
        f"{phase_name(phase)} in {np.count_nonzero(late):,} of {counted(len(late), 'step')} compared"
    )
    title = f"The others wait for rank {rank}"
    advice = f"{_advice(phase, node is not None)} The report with --rank {rank} shows its timings."
    sampled = line_on_late_rank(context, stream, phase, rank, delay.seconds)
    return Finding("straggler", title, phase, claim, evidence, advice, remarks, sampled=sampled, rank=rank)


def line_on_late_rank(
    context: Context, stream: Stream, phase: str, rank: int, seconds: float
) -> SampledLine | None:
    """Gives the line in which a straggler spends more than the rank that is least late."""
    peers = context.peers.get(stream.name)
    if peers is None or phase not in peers.lateness:
        return None
    punctual = peers.ranks[int(peers.lateness[phase].sum(axis=1).argmin())]
    samples = [
        one.stacks.in_rows(~one.is_start_up).in_phase(phase)
        for number in (rank, punctual)
        for one in context.streams_of_rank(number)
        if one.name == stream.name
    ]
    return line_of_excess(samples[0], samples[1], 1.0, seconds) if len(samples) == 2 else None


def _spread(context: Context, peers: Peers, delay: _Delay, seconds: float) -> dict[Cost, float]:
    """Gives the parts in which this rank is late itself, or waits for a late one, with their seconds."""
    left = {phase: _difference_s(peers, delay, phase) for phase in peers.seconds}
    spread = {}
    for cost in sorted(context.parts_of(peers.stream), key=lambda cost: -cost.total_s):
        if left.get(cost.phase):
            spread[cost] = min(left[cost.phase], cost.total_s)
            left[cost.phase] -= spread[cost]
    scale = seconds / max(seconds, sum(spread.values()))
    return {cost: scale * own_s for cost, own_s in spread.items()}


def _difference_s(peers: Peers, delay: _Delay, phase: str) -> float:
    """Gives by how much this rank's phase is longer for the delay, in all steps."""
    own, seconds = peers.ranks.index(peers.stream.record.header.rank), peers.seconds[phase][:, peers.is_usual]
    if not len(delay.culprits):  # each rank is late in some steps, and waits in the others
        difference = (seconds[own] - seconds.min(axis=0)).mean() * (phase in (delay.phase, *OFTEN_WAITS))
    else:
        means = seconds.mean(axis=1)
        difference = np.median(means[delay.culprits]) - np.median(np.delete(means, delay.culprits))
        difference *= 1 if own in delay.culprits else -1
    return max(0.0, float(difference)) * len(peers.rows)


def _advice(phase: str, is_node: bool) -> str:
    if is_node:
        return "Check that node for other jobs, throttling and slow storage, or replace it."
    if phase == "data":
        return "Check that rank's share of the data, its path to the storage, and the cores its workers get."
    if phase in ("callbacks", "metrics", "other"):
        return (
            "Look for work that only this rank does, such as logging. Do it less often, or in the background."
        )
    return "Check that rank's device for throttling or another process, and whether its batches are larger."
