"""The ranks that the others wait for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...text import counted, duration
from ..costs import Cost
from ..patterns import LEAST_MEDIAN_S, LEAST_REPEATED_S, LEAST_SINGLE_S, LONG_RUN_S
from ..ranks import OFTEN_WAITS, Peers, name_ranks
from .base import LEAST_SHARE, Context, Finding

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
    for peers in (context.peers[stream.name] for stream in context.streams if stream.name in context.peers):
        delays = list(filter(None, (_in_phase(context, peers, phase) for phase in peers.lateness)))
        if not delays:
            continue
        # Ranks that are late in the same step delay it only once.
        overlap = _latest_s(np.sum([one.late for one in delays], axis=0)) / sum(
            _latest_s(one.late) for one in delays
        )
        by_culprits: dict[tuple[int, ...], Finding] = {}
        for delay in sorted(delays, key=lambda delay: -delay.seconds):
            delay.seconds = overlap * min(delay.seconds, _latest_s(peers.lateness[delay.phase]))
            finding = _named(peers, delay) if len(delay.culprits) else _moving(peers, delay)
            key = tuple(delay.culprits)
            by_culprits[key] = by_culprits[key].including(finding) if key in by_culprits else finding
        extent = (
            f" Steps before {peers.stream.numbers[peers.rows[0]]:,} were not compared."
            if peers.is_cut
            else ""
        )
        for key, finding in by_culprits.items():
            echo_s = partial(_echo_s, peers, finding, list(key))
            yield replace(finding, remarks=finding.remarks + extent, echo_s=echo_s)


def _latest_s(late: np.ndarray) -> float:
    """Sums the lateness of each step's latest rank."""
    return float(late.max(axis=0).sum(dtype=np.float64))


def _in_phase(context: Context, peers: Peers, phase: str) -> _Delay | None:
    """Looks for ranks that are steadily late, then for long delays in one place, then for ones that move."""
    late = peers.lateness[phase][:, peers.is_usual]
    level, step = float(np.median(peers.level(phase)[peers.is_usual])), peers.stream.usual_step_s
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


def _moving(peers: Peers, delay: _Delay) -> Finding:
    stream, by_step = peers.stream, delay.late.max(axis=0)
    evidence = (
        f"In {stream.name}, the lateness moves between ranks: in {np.mean(by_step > 0):.0%} of the steps, "
        f"one of {delay.late.any(axis=1).sum():,} ranks is about {duration(np.median(by_step[by_step > 0]))} "
        f"late in {delay.phase}, and the others wait"
    )
    title = "Ranks wait for each other"
    return Finding("straggler", title, stream, delay.phase, delay.seconds, evidence, MOVING_LATENESS)


def _named(peers: Peers, delay: _Delay) -> Finding:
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
        f"{phase} in {np.count_nonzero(late):,} of {counted(len(late), 'step')} compared"
    )
    title = f"The others wait for rank {rank}"
    advice = f"{_advice(phase, node is not None)} The report with --rank {rank} shows its timings."
    return Finding("straggler", title, stream, phase, delay.seconds, evidence, advice, rank=rank)


def _echo_s(peers: Peers, finding: Finding, culprits: list[int], cost: Cost) -> float:
    """By how much this rank differs in a part's phase: from the late ranks, or as one from the others."""
    if cost.phase not in peers.seconds:
        return 0.0
    if not culprits:
        return finding.seconds if cost.phase in (finding.subject, *OFTEN_WAITS) else 0.0
    seconds = peers.seconds[cost.phase][:, peers.is_usual].mean(axis=1) * len(peers.rows)
    difference = np.median(seconds[culprits]) - np.median(np.delete(seconds, culprits))
    is_culprit = peers.ranks.index(peers.stream.record.header.rank) in culprits
    return max(0.0, float(difference if is_culprit else -difference))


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
