"""The ranks that the others wait for, in place of the findings that only echo them."""

from dataclasses import dataclass

import numpy as np

from ..words import counted, duration, ranges
from . import advice
from .finding import (
    LEAST_MEDIAN_S,
    LEAST_REPEATED_S,
    LEAST_SHARE,
    LEAST_SINGLE_S,
    LONG_RUN_S,
    Finding,
    matters,
)
from .ranks import OFTEN_WAITS, Peers
from .streams import Stream

_LEAST_STEPS = 4
_STRETCHES, _STRETCH_STEPS = 10, 50


@dataclass
class _Straggler:
    finding: Finding
    # Positions among the ranks. Empty if the lateness moves.
    culprits: np.ndarray
    # Ranks by usual steps: the lateness that the finding claims.
    late: np.ndarray


def with_stragglers(found: list[Finding], stream: Stream, peers: Peers, run_s: float) -> list[Finding]:
    if peers.is_usual.sum() < _LEAST_STEPS:
        return found
    candidates = list(filter(None, (_in_phase(peers, phase, run_s) for phase in peers.lateness)))
    _share_the_wait(candidates, peers)
    stragglers: list[_Straggler] = []
    for one in sorted(candidates, key=lambda one: -one.finding.seconds):
        if same := next((s for s in stragglers if np.array_equal(s.culprits, one.culprits)), None):
            same.finding.absorb(one.finding)
        else:
            stragglers.append(one)
    kept = []
    for finding in found:
        echo_s = min(finding.seconds, sum(_echo_s(finding, one, peers) for one in stragglers))
        if 2 * echo_s < finding.seconds and not _echoes_tracing(finding, peers):
            if echo_s > LEAST_SHARE * finding.seconds:
                finding.remarks += f" That leaves out {duration(echo_s)}, by which the ranks differ."
            finding.seconds -= echo_s
            kept.append(finding)
    # This rank may have waited anywhere, so the stragglers get at most what the other findings leave.
    left_s = float(stream.without_profiler.sum()) - sum(finding.seconds for finding in kept)
    for one in stragglers:
        one.finding.seconds = min(one.finding.seconds, left_s)
        one.finding.remarks += _extent(peers)
        left_s -= one.finding.seconds
    return kept + [one.finding for one in stragglers if matters(one.finding.seconds, run_s, 0)]


def _share_the_wait(stragglers: list[_Straggler], peers: Peers) -> None:
    """Cuts their seconds down to what was measured. Ranks that are late in one step delay it only once."""
    apart_s = sum(_delay_s(one.late) for one in stragglers)
    together_s = _delay_s(np.sum([one.late for one in stragglers], axis=0)) if stragglers else 0
    for one in stragglers:
        measured_s = _delay_s(peers.lateness[one.finding.phase])
        one.finding.seconds = min(one.finding.seconds, measured_s) * together_s / apart_s


def _delay_s(late: np.ndarray) -> float:
    """Sums the lateness of each step's latest rank."""
    return float(late.max(axis=0).sum(dtype=np.float64))


def _in_phase(peers: Peers, phase: str, run_s: float) -> _Straggler | None:
    stream = peers.stream
    late, level = (
        peers.lateness[phase][:, peers.is_usual],
        float(np.median(peers.level(phase)[peers.is_usual])),
    )
    scale = len(peers.rows) / late.shape[1]  # from the usual steps to all
    is_long = run_s >= LONG_RUN_S
    # Ranks that share busy cores differ by much for a while, so a short run must show more.
    least = max(LEAST_MEDIAN_S, (0.05 if is_long else 0.4) * level)
    share = LEAST_SHARE if is_long else 2 * LEAST_SHARE
    steady = _steady(late, least)
    seconds = _delay_s(steady) * scale
    if steady.any() and matters(seconds, run_s, share):
        by_rank = steady.sum(axis=1)
        return _named(peers, phase, np.flatnonzero(by_rank >= by_rank.max() / 10), steady, seconds, run_s)

    size = max(LEAST_REPEATED_S, (0.1 if is_long else 2) * level, 0.1 * stream.usual_step_s)
    bursts = np.where(late >= size, late, 0)
    by_step, by_rank = bursts.max(axis=0), bursts.sum(axis=1, dtype=np.float64)
    is_repeated = np.count_nonzero(by_step) >= 4
    if not is_repeated and by_step.max() < max(LEAST_SINGLE_S, 3 * stream.usual_step_s):
        return None
    culprits = np.flatnonzero(by_rank >= by_rank.max() / 3)
    is_one_place = len(culprits) == 1 or _node_of(peers, culprits) is not None
    if is_one_place and by_rank[culprits].sum() >= 0.8 * by_rank.sum():
        seconds = _delay_s(bursts[culprits]) * (scale if is_repeated else 1)
        return (
            _named(peers, phase, culprits, bursts, seconds, run_s) if matters(seconds, run_s, share) else None
        )

    seconds = float(by_step.sum(dtype=np.float64)) * scale
    if not is_repeated or not matters(seconds, run_s, 2 * share):
        return None
    evidence = (
        f"In {stream.name}, the lateness moves between ranks: in {np.mean(by_step > 0):.0%} of the steps, "
        f"one of {np.count_nonzero(by_rank):,} ranks is about {duration(np.median(by_step[by_step > 0]))} "
        f"late in {phase}, and the others wait"
    )
    finding = Finding("straggler", stream.name, phase, seconds, evidence, advice.MOVING_LATENESS, phase=phase)
    return _Straggler(finding, np.zeros(0, int), bursts)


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


def _named(
    peers: Peers, phase: str, culprits: np.ndarray, late: np.ndarray, seconds: float, run_s: float
) -> _Straggler:
    worst = culprits[late[culprits].sum(axis=1).argmax()]
    numbers = [peers.ranks[index] for index in culprits]
    listed = ranges(numbers[:16]) + (f" and {len(numbers) - 16:,} more" if len(numbers) > 16 else "")
    if node := _node_of(peers, culprits):
        who = f"node {node} (ranks {listed}), which is"
    elif len(numbers) > 1:
        who = f"ranks {listed}, which are"
    else:
        who = f"rank {listed} (on {peers.nodes[worst]}), which is"
    delays = late[worst][late[worst] > 0]
    evidence = (
        f"In {peers.stream.name}, the other ranks wait for {who} {duration(np.median(delays))} late in "
        f"{phase} in {len(delays):,} of {counted(late.shape[1], 'step')} compared"
    )
    rank = peers.ranks[worst]
    remedy = (
        f"{advice.for_straggler(phase, node is not None)} The report with --rank {rank} shows its timings."
    )
    finding = Finding("straggler", peers.stream.name, phase, seconds, evidence, remedy, rank, phase)
    return _Straggler(finding, culprits, late)


def _extent(peers: Peers) -> str:
    first = peers.stream.numbers[peers.rows[0]]
    return f" Steps before {first:,} were not compared." if peers.is_cut else ""


def _echo_s(finding: Finding, straggler: _Straggler, peers: Peers) -> float:
    """The part of a finding by which this rank differs: from the late ranks, or as one from the others."""
    if finding.phase not in peers.seconds:
        return 0.0
    if not len(straggler.culprits):
        is_related = finding.phase in (straggler.finding.phase, *OFTEN_WAITS)
        return straggler.finding.seconds if is_related else 0.0
    seconds = peers.seconds[finding.phase][:, peers.is_usual].mean(axis=1) * len(peers.rows)
    difference = np.median(seconds[straggler.culprits]) - np.median(np.delete(seconds, straggler.culprits))
    is_culprit = peers.ranks.index(peers.stream.record.header.rank) in straggler.culprits
    return max(0.0, float(difference if is_culprit else -difference))


def _echoes_tracing(finding: Finding, peers: Peers) -> bool:
    is_waiting = finding.kind == "stalls" and finding.phase in OFTEN_WAITS
    return is_waiting and bool(np.isin(finding.rows, peers.rows[~peers.is_usual]).mean() > 0.5)
