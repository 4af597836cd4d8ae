"""Whether a job hangs, judged from its ranks' heartbeats. A false hang is worse than a late one."""

from dataclasses import dataclass

from ..store.communication import Communication, Line
from ..store.live import EVALUATION, STUCK_AFTER_S, Standstill
from .hang_words import ALONE, Cause, describe_blockage, describe_standstills, line_of
from .report import HangRow
from .status import RankStatus
from .waits import Blockage, Why, find_blockage

# In units of the time after which a rank counts as stuck: a wait for another rank, and a standstill alone.
_WAIT, _ALONE = 2, 6
# How many times longer it may take if the rank computes, starts up, or cannot be seen.
_IN_DOUBT = 6
# A compile, a checkpoint or an evaluation may stay at one line for this long.
LONG_WORK_S = 1800.0
# Just under NCCL's timeout. A job that has ended after such a wait was ended by it.
_TIMEOUT_S = 590.0
# Heartbeats come every 2 s, so one that is this much older than the newest has been left behind.
_LEFT_BEHIND_S = 5.0


@dataclass(frozen=True)
class Hang:
    """What a job waits for. Without a blockage, no rank waits for another."""

    text: str
    cause: Cause
    blockage: Blockage | None
    ranks: list[int]  # those to look at
    where: Line | None
    seconds: float | None
    is_certain: bool = True  # false while it may be no more than a long wait

    @property
    def row(self) -> HangRow:
        if self.blockage is None:
            return HangRow(collective=None, group=None, missing_ranks=[])
        operation = self.blockage.waits[0].operation
        group = self.blockage.titles[operation.group]
        return HangRow(
            collective=operation.name or None, group=group, missing_ranks=sorted(self.blockage.absent)
        )


def hang_of(statuses: list[RankStatus], stuck_after_s: float = STUCK_AFTER_S) -> Hang | None:
    found = wait_of(statuses, stuck_after_s)
    return found if found and found.is_certain else None


def wait_of(statuses: list[RankStatus], stuck_after_s: float = STUCK_AFTER_S) -> Hang | None:
    """Describes what a job waits for, also if it is too early to call that a hang."""
    if not any(one.beat.standstill or one.beat.has_failed_waiting for one in statuses):
        return None
    return _Judge(statuses, stuck_after_s).verdict()


def hang_in(blockage: Blockage) -> Hang:
    """Describes what the ranks of some flight recorder dumps wait for."""
    text, cause, where = describe_blockage(blockage, {}, set())
    return Hang(text, cause, blockage, sorted(blockage.absent), where, None)


def _still(status: RankStatus) -> Standstill:
    return status.beat.standstill or Standstill()


class _Judge:
    def __init__(self, statuses: list[RankStatus], stuck_after_s: float) -> None:
        self._ranks = {one.attempt.header.rank: one for one in statuses}
        self._unit_s = stuck_after_s
        newest_s = min(one.age_s for one in statuses)
        # If all were killed at once, no one of them is to blame for being gone.
        has_survivors = any(
            one.state in ("running", "stuck")
            or (one.beat.has_failed_waiting and _still(one).seconds < stuck_after_s)
            for one in statuses
        )
        # The last heartbeat of these says nothing of where they are now.
        self._lost = {
            rank
            for rank, one in self._ranks.items()
            if (one.state in ("silent", "gone") and one.age_s - newest_s > _LEFT_BEHIND_S)
            or (one.state == "gone" and has_survivors)
        }

    def verdict(self) -> Hang | None:
        # If a launcher has killed the ranks that waited, their last heartbeats still tell of that.
        for lost in (self._lost, {rank for rank in self._lost if not self._ranks[rank].beat.communication}):
            known = {rank: one.beat.communication for rank, one in self._ranks.items() if rank not in lost}
            communication = {rank: known.get(rank) or Communication() for rank in self._ranks}
            steps = {rank: one.beat.step for rank, one in self._ranks.items()}
            if blockage := find_blockage(communication, steps):
                self._lost = lost
                return self._across_ranks(blockage)
        return self._alone()

    def _across_ranks(self, blockage: Blockage) -> Hang | None:
        waiters = [self._ranks[rank] for wait in blockage.waits for rank in wait.ranks]
        seconds = max(_still(one).seconds for one in waiters)
        has_failed = any(one.beat.has_failed_waiting for one in waiters)
        absent = blockage.absent
        if has_failed and seconds < _WAIT * self._unit_s:
            # gloo raises as soon as a peer has gone. If that one has raised too, its error is the story.
            states = {self._ranks[rank].state if rank in self._ranks else "" for rank in absent}
            if not states or not states <= {"gone", "finished"}:
                return None
            is_certain = True
        elif has_failed or (seconds >= _TIMEOUT_S and not any(one.is_live for one in waiters)):
            is_certain = True
        elif seconds < self._unit_s:
            return None
        else:
            verdicts = (self._holds_up(rank, one.why, waiters, seconds) for rank, one in absent.items())
            is_certain = seconds >= _WAIT * self._unit_s and (not absent or any(verdicts))
        text, cause, where = describe_blockage(blockage, self._ranks, self._lost)
        return Hang(text, cause, blockage, sorted(absent), where, seconds or None, is_certain)

    def _holds_up(self, rank: int, why: Why, waiters: list[RankStatus], seconds: float) -> bool:
        """Tells whether the others have waited for a rank for longer than its work can explain."""
        wait_s = _WAIT * self._unit_s
        if why == Why.UNKNOWN:  # it may write to another node's disk
            return seconds >= _IN_DOUBT * wait_s
        status = self._ranks[rank]
        if why != Why.ELSEWHERE or (rank in self._lost and status.state == "gone" and waiters[0].is_live):
            return True
        if status.state == "finished":  # it may be between two calls, with the others in the next
            is_between = all(one.beat.calls_ended >= status.beat.calls_ended for one in waiters)
            return seconds >= (LONG_WORK_S if is_between else wait_s)
        if status.state == "failed" and not status.beat.standstill:
            return waiters[0].is_live or seconds >= _IN_DOUBT * wait_s
        all_evaluate = all(_still(one).work == EVALUATION for one in waiters)
        own_s = seconds if rank in self._lost else _still(status).seconds
        return own_s >= _patience_s(status, wait_s, all_evaluate)

    def _alone(self) -> Hang | None:
        """Finds ranks that stand still and wait for no other. If any rank moves, the job does."""
        ranks = {rank: one for rank, one in self._ranks.items() if one.state != "finished"}
        if not ranks or any(
            _still(one).seconds < _patience_s(one, _ALONE * self._unit_s) for one in ranks.values()
        ):
            return None
        first = min(ranks)
        seconds = min(_still(one).seconds for one in ranks.values())
        return Hang(
            describe_standstills(ranks), ALONE, None, list(ranks), line_of(_still(ranks[first])), seconds
        )


def _patience_s(status: RankStatus, least_s: float, all_evaluate: bool = False) -> float:
    """Gives how long a rank may stand still before that is a hang."""
    still = _still(status)
    if still.work and not (still.work == EVALUATION and all_evaluate):
        return LONG_WORK_S
    in_doubt = still.is_computing or status.beat.is_starting
    return max(least_s * (_IN_DOUBT if in_doubt else 1), 2 * status.beat.longest_standstill_s)
