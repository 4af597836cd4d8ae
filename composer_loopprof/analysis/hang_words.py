"""A hang in sentences: who waits in what, why the others are not there, and what to try."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from ..store.communication import Line, Operation
from ..store.live import Standstill
from .ranks import name_ranks
from .status import SILENT_AFTER_S, RankStatus
from .waits import Absence, Blockage, Wait, Why

_MOST_WAITS, _MOST_REASONS, _MOST_LISTED = 3, 3, 16


class Cause(NamedTuple):
    subject: str
    advice: str


ELSEWHERE = Cause(
    "elsewhere",
    "Find out what each missing rank waits for: the others only wait for it. If its work is meant to take "
    "this long, raise the process group's timeout.",
)
ENDED = Cause(
    "ended",
    "Give all ranks the same number of batches and the same reasons to stop, for example with "
    "DistributedSampler and drop_last=True, or put the loop inside DDP's `model.join()`.",
)
DIED = Cause(
    "died",
    "Read each missing rank's log, and its node's `dmesg`: a kill for lack of memory leaves no traceback.",
)
SILENT = Cause(
    "silent",
    "On a silent rank's node, `py-spy dump --native --pid PID` shows the call that holds the GIL. If the "
    "process is gone, read its log and the node's `dmesg`.",
)
MISMATCH = Cause(
    "mismatch",
    "All ranks of a group must call the same collectives, in the same order and with the same sizes. Look "
    "for a branch that only some ranks take, such as logging, an evaluation or a skipped batch, and for "
    "uneven numbers of batches.",
)
DEVICE = Cause(
    "device",
    "Look for a CUDA error in each missing rank's log, and for Xid errors in its node's `dmesg`. If there "
    "is none, look for a kernel that never ends, and check that the ranks' sizes agree.",
)
TRANSFER = Cause(
    "transfer",
    "Check the network and the GPUs of those ranks, and run with NCCL_DEBUG=INFO. For an all_to_all, check "
    "that the ranks' split sizes agree.",
)
UNSEEN = Cause(
    "unseen",
    "Read each missing rank's own log: it may have died, or never have started. Or gather the files of all "
    "nodes in one folder.",
)
ALONE = Cause(
    "standstill",
    "Find out what that line waits for, such as storage, a lock or a queue. `loopprof status` shows the "
    "stacks of the loader's workers and of the other threads.",
)


class _Reason(NamedTuple):
    """What follows a rank's name. `[one|many]` has a verb's two forms."""

    words: str
    cause: Cause
    where: Line | None = None


def describe_blockage(
    blockage: Blockage, statuses: Mapping[int, RankStatus], lost: set[int]
) -> tuple[str, Cause, Line | None]:
    """Gives the sentences, with the main cause and its line. Dumps have no `statuses`."""
    sentences: list[str] = []
    reasons: list[_Reason] = []
    for wait in blockage.waits[:_MOST_WAITS]:
        is_over = bool(statuses) and not any(statuses[rank].is_live for rank in wait.ranks)
        with_size = any(_is_same_but_for_size(one.operation, wait.operation) for one in wait.absent.values())
        verb = "waited" if is_over else "[waits|wait]"
        what = _named(wait.operation, blockage.titles, with_size)
        line = wait.operation.where or _line_of_mismatch(wait, statuses)
        sentences.append(_about(wait.ranks, f"{verb} in {what}{_at(line, ', called at ')}"))
        alike: dict[_Reason, list[int]] = defaultdict(list)
        for rank, absence in sorted(
            wait.absent.items(), key=lambda item: (item[1].why == Why.UNKNOWN, item[0])
        ):
            alike[_reason(absence, wait, blockage.titles, statuses, rank, rank in lost)].append(rank)
        listed = list(alike.items())
        sentences += [_about(ranks, reason.words) for reason, ranks in listed[:_MOST_REASONS]]
        if rest := [rank for _, ranks in listed[_MOST_REASONS:] for rank in ranks]:
            sentences.append(_about(rest, "[is|are] missing too"))
        reasons += alike
    if rest := [rank for wait in blockage.waits[_MOST_WAITS:] for rank in wait.absent]:
        sentences.append(_about(rest, "[holds|hold] up others"))
    if not reasons:
        is_p2p = blockage.waits[0].operation.is_p2p
        who = "The other end has" if is_p2p else "All ranks of the group have"
        sentences.append(f"{who} entered it, and the transfer does not finish.")
    if len(blockage.in_turn) > _MOST_LISTED:
        sentences.append(f"Another {len(blockage.in_turn):,} ranks are held up in turn.")
    elif blockage.in_turn:
        sentences.append(_about(blockage.in_turn, "[is|are] held up in turn"))
    main = reasons[0] if reasons else _Reason("", TRANSFER, blockage.waits[0].operation.where)
    return " ".join(sentences), main.cause, main.where


def describe_standstills(statuses: Mapping[int, RankStatus]) -> str:
    """Says where ranks stand that wait for no other."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, status in statuses.items():
        alike[_place(status)].append(rank)
    if next(iter(statuses.values())).attempt.header.world_size == 1:
        return _about([0], next(iter(alike))).replace("Rank 0", "The loop", 1)
    fewest_first = sorted(alike.items(), key=lambda item: len(item[1]))
    return " ".join(_about(ranks, place) for place, ranks in fewest_first[:_MOST_REASONS])


def line_of(still: Standstill) -> Line | None:
    """Gives the line to look at: a busy worker's, if the loop waits for its loader."""
    return next((worker.where for worker in still.workers if worker.where), still.where)


def ending_of(exit_code: int) -> str:
    return f"was killed by signal {-exit_code}" if exit_code < 0 else f"has ended with exit code {exit_code}"


def _about(ranks: list[int], words: str) -> str:
    words = re.sub(r"\[(\w+)\|(\w+)\]", r"\2" if ranks[1:] else r"\1", words)
    return f"R{name_ranks(ranks)[1:]} {words}."


def _at(line: Line | None, lead: str) -> str:
    return f"{lead}{PurePath(line.file).name}:{line.line}" if line else ""


def _named(operation: Operation, titles: Mapping[str, str], with_size: bool = False) -> str:
    """Gives words such as `all_reduce 812 of group tp`."""
    if operation.is_p2p:
        way = "to" if operation.name == "send" else "from"
        what = f"a {operation.name}" + ("" if operation.peer is None else f" {way} rank {operation.peer}")
    elif operation.number is None:
        what = operation.name or "a collective"
    else:
        what = f"{operation.name or 'collective'} {operation.number}"
    return f"{what} of group {titles[operation.group]}" + (f" with {operation.size}" if with_size else "")


def _line_of_mismatch(wait: Wait, statuses: Mapping[int, RankStatus]) -> Line | None:
    """Gives the line of the ranks that wait, if others are in another call: either may be the wrong one."""
    is_mismatch = any(one.operation and one.why != Why.BEHIND for one in wait.absent.values())
    if not (statuses and is_mismatch) or wait.operation.is_on_device:
        return None
    lines = {still.where if (still := statuses[rank].beat.standstill) else None for rank in wait.ranks}
    return lines.pop() if len(lines) == 1 else None


def _has_failed_at_once(status: RankStatus) -> bool:
    """gloo raises as soon as a peer's process has gone, however long the rank then takes to end."""
    still = status.beat.standstill
    return status.beat.has_failed_waiting and not (still and still.seconds)


def _is_same_but_for_size(one: Operation | None, other: Operation) -> bool:
    return bool(one and (one.group, one.name) == (other.group, other.name) and one.size != other.size)


def _place(status: RankStatus) -> str:
    """Says where a rank is, as in `is at data.py:41`."""
    still = status.beat.standstill
    verb = "[is|are]" if status.is_live else "[was|were]"
    if still is None:
        return f"{verb} still at work"
    for worker in still.workers:
        if worker.exit_code:
            return f"{verb} in a loader whose {worker.name} {ending_of(worker.exit_code)}"
    work = f" in {still.work}" if still.work else ""
    if (line := line_of(still)) != still.where:
        return f"{verb}{work} waiting for a loader's worker{_at(line, ' at ')}"
    return (
        f"{verb}{work}{_at(line, ' at ')}" if line or work else f"{verb} in {status.beat.span or 'a library'}"
    )


def _reason(
    absence: Absence,
    wait: Wait,
    titles: Mapping[str, str],
    statuses: Mapping[int, RankStatus],
    rank: int,
    is_lost: bool,
) -> _Reason:
    status, other = statuses.get(rank), absence.operation
    still = status.beat.standstill if status else None
    if absence.why == Why.UNKNOWN:
        return _Reason(f"[has|have] left no {'record' if statuses else 'dump'}", UNSEEN)
    if absence.why == Why.NOT_STARTED:
        return _Reason("[has|have] queued it, but [its|their] GPU has not begun it", DEVICE)
    if other and absence.why == Why.BEHIND:
        words = f"[has|have] not finished {_named(other, titles)}, which [its|their] peers have"
        return _Reason(f"{words}: [its|their] GPU has stopped or failed", DEVICE, other.where)
    if other:
        # The stack is at the call only if that blocks.
        line = other.where or (still.where if still and not other.is_on_device else None)
        what = _named(other, titles, _is_same_but_for_size(other, wait.operation))
        return _Reason(f"[has|have] entered {what} instead{_at(line, ', at ')}", MISMATCH, line)
    absent = "[has|have] not entered it"
    if status is None:
        return _Reason(absent, ELSEWHERE)
    if status.state == "finished":
        return _Reason(f"{absent}, and [has|have] ended [its|their] loop", ENDED)
    if is_lost and status.state == "silent":
        line = still.where if still and status.is_spied_on else None
        why = "holds the GIL, is suspended, or has lost its node"
        words = f"{absent}, and [sends|send] no heartbeat: the process {why}"
        return _Reason(words + _at(line, ". It is at "), SILENT, line)
    if is_lost:
        waiters = [statuses[one] for one in wait.ranks]
        is_sudden = any(status.age_s - one.age_s < SILENT_AFTER_S for one in waiters)
        if is_sudden or any(one.is_live or _has_failed_at_once(one) for one in waiters):
            return _Reason(f"{absent}, and [has|have] died", DIED)
        return _Reason(
            f"{absent}, and had gone silent: the process died, held the GIL or was suspended", SILENT
        )
    if status.state == "failed" and not (still and still.seconds):
        return _Reason(f"{absent}: an error has ended [its|their] loop", DIED)
    absent = absent if status.is_live else "had not entered it"
    return _Reason(f"{absent}, and {_place(status)}", ELSEWHERE, line_of(still) if still else None)
