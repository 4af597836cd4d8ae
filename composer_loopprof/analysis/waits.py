"""Who waits for whom. Each rank waits in its oldest unfinished operation, for the members that are not in it.

Those may be waiting too, so the waits are followed to the ranks that wait for nobody.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from msgspec import structs

from ..store.communication import Communication, Group, Operation, ranks_in

# A rank can finish these although another has not begun them.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_NO_GROUP = Group("", "")


class Why(Enum):
    """Why a rank holds up an operation."""

    ELSEWHERE = auto()  # it has not entered it, and waits for nobody
    IN_ANOTHER = auto()  # it has entered another operation, or the same with another size
    BEHIND = auto()  # its device has not finished a collective that its peers have
    NOT_STARTED = auto()  # it has queued it, and its device has not begun
    UNKNOWN = auto()  # nothing is known of it


@dataclass(frozen=True)
class Absence:
    why: Why
    operation: Operation | None = None  # the one that it is in instead


@dataclass(frozen=True)
class Wait:
    """Ranks in one operation. With nobody `absent`, all have entered it and the transfer hangs."""

    operation: Operation
    ranks: list[int]
    absent: dict[int, Absence]


@dataclass(frozen=True)
class Blockage:
    """The waits that lead straight to a cause, the main one first."""

    waits: list[Wait]
    in_turn: list[int]  # the ranks that wait for those that wait
    titles: dict[str, str]  # of the groups

    @property
    def absent(self) -> dict[int, Absence]:
        return {rank: absence for wait in self.waits for rank, absence in wait.absent.items()}


def find_blockage(ranks: Mapping[int, Communication], steps: Mapping[int, int] = {}) -> Blockage | None:
    """Finds what the ranks wait for; None if none waits.

    Args:
        ranks: What is known of each. One that is known to be in no operation may have no groups.
        steps: How far each has come. Of two halves that disagree, the one ahead has skipped something.
    """
    job = _Job(ranks, steps)
    if not (waits := job.causes()):
        return None
    named = {rank for wait in waits for rank in (*wait.ranks, *wait.absent)}
    return Blockage([job.numbered(wait) for wait in waits], sorted(job.pending.keys() - named), job.titles)


class _Job:
    def __init__(self, ranks: Mapping[int, Communication], steps: Mapping[int, int]) -> None:
        self._ranks, self._steps = ranks, steps
        known: dict[str, dict[int, Group]] = defaultdict(dict)
        for rank, one in sorted(ranks.items()):
            for name, group in one.groups.items():
                known[name][rank] = group
        self._groups = dict(known)
        self.titles = {name: next(iter(views.values())).title for name, views in known.items()}
        self._members = {name: self._members_of(name) for name in known}
        self._has_p2p = {name for name, views in known.items() if any(v.has_p2p for v in views.values())}
        listed = {
            rank: [op for op in one.pending if op.group in known] for rank, one in sorted(ranks.items())
        }
        self.pending = {rank: operations for rank, operations in listed.items() if operations}
        self._add_counted_waits()
        self._behind = dict(self._ranks_behind())

    def _members_of(self, group: str) -> tuple[int, ...]:
        if listed := next((view.ranks for view in self._groups[group].values() if view.ranks), ""):
            return ranks_in(listed)
        return tuple(
            range(max(self._ranks) + 1) if self.titles[group] == "default_pg" else self._groups[group]
        )

    def _view(self, rank: int, group: str) -> Group:
        return self._groups[group].get(rank, _NO_GROUP)

    def _collectives(self, rank: int, group: str) -> list[Operation]:
        return [one for one in self.pending.get(rank, ()) if one.group == group and not one.is_p2p]

    def _entered(self, rank: int, operation: Operation) -> int:
        """Gives the number of a rank's last collective in that operation's group."""
        view = self._view(rank, operation.group)
        can_count = operation.is_on_device and operation.group not in self._has_p2p
        return max(view.entered or 0, (view.counted or 0) if can_count else 0)

    def _finished(self, rank: int, operation: Operation) -> int:
        """Gives the number up to which a rank has finished that group's collectives."""
        numbers = [one.number or 1 for one in self._collectives(rank, operation.group)]
        return min(numbers) - 1 if numbers else self._entered(rank, operation)

    # Without a flight recorder

    def _add_counted_waits(self) -> None:
        """Adds the waits that only the groups' counts show. The busiest group is the likeliest."""
        found: dict[int, list[Operation]] = defaultdict(list)
        for group in sorted(self._groups, key=lambda name: -max(self._counts(name).values(), default=0)):
            for rank, operation in self._counted_waits(group):
                found[rank].append(operation)
        for rank, operations in found.items():
            own = self.pending.get(rank, [])
            if all(one.is_on_device for one in own):  # a blocking call is where the rank really waits
                self.pending[rank] = [*operations, *own]

    def _counts(self, group: str) -> dict[int, int]:
        counts = {rank: view.entered or view.counted or 0 for rank, view in self._groups[group].items()}
        return {} if any(view.is_recorded for view in self._groups[group].values()) else counts

    def _counted_waits(self, group: str) -> Iterator[tuple[int, Operation]]:
        """A rank that is ahead of a member waits in the first collective which that one has not entered."""
        if not (counts := self._counts(group)) or group in self._has_p2p:
            return
        least, most = min(counts.values()), max(counts.values())
        has_lost_one = any(rank in self._ranks and rank not in counts for rank in self._members[group])
        calls = {rank: call for rank in counts for call in self._collectives(rank, group)}
        least_in_call = min((counts[rank] for rank in calls), default=most + 1)
        for rank, count in counts.items():
            implied, is_ahead = self._ranks[rank].implied, count > least
            may_wait = is_ahead or (has_lost_one and count == most > 0)
            if self._view(rank, group).entered is not None:
                # The host has run ahead, so its stack names the collective only if that is its last.
                if is_ahead:
                    name = calls[rank].name if rank in calls and count == least + 1 else ""
                    yield rank, Operation(group, name, least + 1, is_on_device=True)
                elif may_wait and rank not in calls:
                    yield rank, Operation(group, is_on_device=True)
            elif (may_wait or count >= least_in_call) if implied else (is_ahead and not calls):
                yield rank, Operation(group, implied)

    def numbered(self, wait: Wait) -> Wait:
        """Numbers a blocking collective that no flight recorder has, if the counts agree on it."""
        operation = wait.operation
        if operation.number is not None or operation.is_p2p or operation.is_on_device:
            return wait
        counts = self._counts(operation.group)
        own = {counts.get(rank) for rank in wait.ranks}
        if len(own) > 1 or not (number := own.pop()):
            return wait
        # DDP starts several at once.
        next_ones = (counts[rank] + (rank not in self.pending) for rank in wait.absent if rank in counts)
        return replace(wait, operation=structs.replace(operation, number=min([number, *next_ones])))

    # The causes

    def _ranks_behind(self) -> Iterator[tuple[int, Operation]]:
        """Yields the ranks that have not finished a collective which a peer has: their device has stopped."""
        found: dict[int, list[Operation]] = defaultdict(list)
        for group, views in self._groups.items():
            oldest = {}
            for rank in (rank for rank, view in views.items() if view.is_recorded):
                own = (one for one in self._collectives(rank, group) if one.name not in _ROOTED)
                if (first := next(own, None)) and first.is_on_device and first.number:
                    oldest[rank] = first
            if not oldest:
                continue
            sample, lowest = next(iter(oldest.values())), min(one.number or 0 for one in oldest.values())
            finished = max(self._finished(rank, sample) for rank in views)
            entered = min(self._entered(rank, sample) for rank in views)
            for rank, operation in oldest.items():
                # One that lacks only the last may be waiting for a rank that is further behind.
                number = operation.number or 0
                if number <= entered and (number < finished or number == finished == lowest):
                    found[rank].append(operation)
        return ((rank, min(own, key=self.pending[rank].index)) for rank, own in found.items())

    def causes(self) -> list[Wait]:
        waits = self._waits((rank, own[0]) for rank, own in self.pending.items() if rank not in self._behind)
        awaited = {rank: wait.absent for wait in waits for rank in wait.ranks}
        direct = [self._narrowed(wait, awaited) for wait in waits]
        known = [wait for wait in direct if any(one.why != Why.UNKNOWN for one in wait.absent.values())]
        if causes := _covering(known) or _covering(direct):
            return causes
        if self._behind:
            absent = {rank: Absence(Why.BEHIND, operation) for rank, operation in self._behind.items()}
            return [Wait(next(iter(self._behind.values())), list(absent), absent)]
        if transfers := [wait for wait in waits if not wait.absent or self._is_met(wait)]:
            return [replace(max(transfers, key=_weight), absent={})]
        # An early send need not be what holds a rank up.
        later = self._waits((rank, one) for rank, own in self.pending.items() for one in own[1:])
        return _covering([self._narrowed(wait, {}) for wait in later]) or self._deadlock(waits)

    def _waits(self, entered: Iterable[tuple[int, Operation]]) -> list[Wait]:
        """Gathers the ranks of each operation. All members that it still needs count as absent."""
        alike: dict[object, dict[int, Operation]] = defaultdict(dict)
        for rank, one in entered:
            alike[one.group, one.number, one.is_p2p, one.peer][rank] = one
        return [self._wait(operations) for operations in alike.values()]

    def _wait(self, operations: dict[int, Operation]) -> Wait:
        first = next(iter(operations.values()))
        members = self._members[first.group] if first.peer is None else (first.peer,)
        absent = {
            rank: Absence(Why.ELSEWHERE)
            for rank in members
            if rank not in operations and not (first.number and self._finished(rank, first) >= first.number)
        }
        if first.is_p2p:
            return Wait(first, list(operations), absent)
        variants: dict[tuple[str, str], list[int]] = defaultdict(list)
        for rank, one in operations.items():
            variants[one.name, one.size].append(rank)
        usual = operations[max(variants.items(), key=self._usualness)[1][0]]
        odd = {rank: Absence(Why.IN_ANOTHER, one) for rank, one in operations.items() if _differ(one, usual)}
        if not absent and not odd and any(one.is_started for one in operations.values()):
            odd = {rank: Absence(Why.NOT_STARTED) for rank, one in operations.items() if not one.is_started}
        return Wait(usual, [rank for rank in operations if rank not in odd], absent | odd)

    def _usualness(self, variant: tuple[tuple[str, str], list[int]]) -> tuple[object, ...]:
        """The majority is right. In a tie, a rank at a barrier or at a later step has left the others."""
        (name, _), ranks = variant
        return bool(name), len(ranks), name != "barrier", -self._steps.get(ranks[0], 0), -ranks[0]

    def _narrowed(self, wait: Wait, awaited: Mapping[int, Mapping[int, Absence]]) -> Wait:
        """Keeps those of the absent ranks that are a cause themselves."""
        causes = {}
        for rank, absence in wait.absent.items():
            if absence.why != Why.ELSEWHERE:
                causes[rank] = absence
            elif rank in self._behind:
                causes[rank] = Absence(Why.BEHIND, self._behind[rank])
            elif rank not in self.pending:
                causes[rank] = absence if rank in self._ranks else Absence(Why.UNKNOWN)
            elif not wait.operation.is_p2p and self._only_awaits_its_waiters(rank, awaited):
                causes[rank] = Absence(Why.IN_ANOTHER, self.pending[rank][0])
        known = {rank: one for rank, one in causes.items() if one.why != Why.UNKNOWN}
        # If most of a group's files are lacking, that says nothing about its ranks.
        is_sample = known and 2 * (len(causes) - len(known)) >= len(self._members[wait.operation.group])
        return replace(wait, absent=known if is_sample else causes)

    def _only_awaits_its_waiters(self, rank: int, awaited: Mapping[int, Mapping[int, Absence]]) -> bool:
        """Tells whether a rank has only sends and receives open, with peers that wait for it in turn."""
        if not all(one.is_p2p and one.peer is not None for one in self.pending[rank]):
            return False
        seen: set[int] = set()
        todo = [rank]
        while todo:
            if rank in (further := awaited.get(todo.pop(), {})):
                return True
            todo += further.keys() - seen
            seen.update(further)
        return False

    def _is_met(self, wait: Wait) -> bool:
        """Tells whether the peer of a send waits in the receive, or the other way round."""
        own = wait.operation
        return any(
            theirs.peer in wait.ranks and theirs.group == own.group and theirs.name != own.name
            for theirs in self.pending.get(-1 if own.peer is None else own.peer, [])[:1]
        )

    def _deadlock(self, waits: list[Wait]) -> list[Wait]:
        """Gives the largest wait of a circle. Ranks that nobody waits for are not part of one."""
        while True:
            awaited = {rank for wait in waits for rank in wait.absent}
            kept = [wait for wait in waits if awaited.intersection(wait.ranks)]
            if len(kept) in (0, len(waits)):
                break
            waits = kept
        if not waits:
            return []
        main = max(waits, key=lambda wait: (*_weight(wait), -self._steps.get(wait.ranks[0], 0)))
        absent = {rank: Absence(Why.IN_ANOTHER, self.pending[rank][0]) for rank in main.absent}
        return [replace(main, absent=absent)]


def _differ(one: Operation, other: Operation) -> bool:
    pairs = ((one.name, other.name), (one.size, other.size))
    return any(own and theirs and own != theirs for own, theirs in pairs)


def _weight(wait: Wait) -> tuple[bool, int]:
    return not wait.operation.is_p2p, len(wait.ranks)


def _covering(waits: list[Wait]) -> list[Wait]:
    """Picks the largest waits that name each absent rank once."""
    chosen: list[Wait] = []
    named: set[int] = set()
    for wait in sorted(waits, key=_weight, reverse=True):
        if new := {rank: absence for rank, absence in wait.absent.items() if rank not in named}:
            chosen.append(replace(wait, absent=new))
            named.update(new)
    return chosen
