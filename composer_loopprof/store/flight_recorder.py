"""Reads what torch's flight recorder holds for one rank: a live job's, or a dump in a pickle or in JSON."""

import re
from collections import Counter
from math import prod
from typing import Any

import msgspec
from msgspec import Struct

from ..text import storable
from ..whose_code import is_users_file
from .communication import Communication, Group, Line, Operation, agreed_size, collective_name, ranks_in

# The later ones only queue behind these.
_MOST_PENDING_IN_GROUP = 8
_PEER = re.compile(r"(?:->|<-)(\d{1,7})$")


class _Frame(Struct):
    name: str
    filename: str
    line: int


class _Entry(Struct):
    process_group: tuple[str, str]  # its name and its description
    profiling_name: str  # such as "nccl:all_reduce" or "nccl:send 0->3"
    collective_seq_id: int  # for a send or a receive, that of the collective before it
    p2p_seq_id: int = 0
    pg_id: int | None = None  # the group's number in this process only
    is_p2p: bool = False
    state: str = "scheduled"
    retired: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    frames: list[_Frame] = []  # innermost first

    @property
    def is_on_device(self) -> bool:
        return not self.profiling_name.startswith("gloo")

    @property
    def name(self) -> str:
        return collective_name(self.profiling_name.rpartition(":")[2].partition(" ")[0])

    @property
    def is_finished(self) -> bool:
        # Before torch 2.16, gloo's are retired and never completed. On a device, that means a timeout.
        return self.state == "completed" or (self.retired and not self.is_on_device)

    @property
    def launch(self) -> tuple[str, int, int]:
        """What the entries of one batch share."""
        return self.process_group[0], self.collective_seq_id, self.p2p_seq_id


class _Config(Struct):
    desc: str = ""
    ranks: str | list[int] = ""


class _Status(Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1

    @property
    def is_idle(self) -> bool:
        return self.last_enqueued_collective == self.last_completed_collective


class Dump(Struct):
    """It may hold the last few thousand operations, or only the unfinished ones."""

    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[int, _Status] = {}

    @property
    def is_idle(self) -> bool:
        return all(status.is_idle for status in self.pg_status.values())


def as_dump(content: Any) -> Dump:
    """Checks a dump's plain data, and raises ValueError if it is something else."""
    try:
        return msgspec.convert(content, Dump, strict=False, str_keys=True)  # JSON has its numbers as text
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def communication_in(dump: Dump) -> Communication:
    groups = {name: _group(name, config.desc, str(config.ranks)) for name, config in dump.pg_config.items()}
    for entry in dump.entries:
        name, description = entry.process_group
        group = groups.get(name) or groups.setdefault(name, _group(name, description, ""))
        group.entered = max(group.entered or 0, entry.collective_seq_id)
        group.has_p2p |= entry.is_p2p or entry.p2p_seq_id > 0
    statuses = _statuses(dump)
    for name, status in statuses.items():
        groups[name].counted = status.last_enqueued_collective
    pending, kept = [], Counter[str]()
    for entry in _unfinished(dump.entries, statuses):
        kept[name := entry.process_group[0]] += 1
        if kept[name] <= _MOST_PENDING_IN_GROUP:
            pending.append(_operation(entry, groups[name]))
    return Communication(groups, pending)


def last_retired(dump: Dump, groups: dict[str, Group]) -> Operation | None:
    """Gives the last operation, if the dump does not tell whether it has finished or timed out."""
    unsure = [last for last in dump.entries[-1:] if last.is_finished and last.state != "completed"]
    return _operation(unsure[0], groups[unsure[0].process_group[0]]) if unsure else None


def group_title(name: str, description: str) -> str:
    return storable(name if description in ("", "undefined") else description)


def _group(name: str, description: str, ranks: str) -> Group:
    return Group(group_title(name, description), ranks if ranks_in(ranks) else "", is_recorded=True)


def _statuses(dump: Dump) -> dict[str, _Status]:
    """Gives each group's counters. Only entries link their numbers to names, but both rise together."""
    names = {entry.pg_id: entry.process_group[0] for entry in dump.entries}
    if len(dump.pg_config) == len(dump.pg_status) and all(name.isdecimal() for name in dump.pg_config):
        in_order = dict(zip(sorted(dump.pg_status), sorted(dump.pg_config, key=int), strict=True))
        if names.items() <= in_order.items():
            names.update(in_order.items())
    return {names[number]: status for number, status in dump.pg_status.items() if number in names}


def _unfinished(entries: list[_Entry], statuses: dict[str, _Status]) -> list[_Entry]:
    """NCCL never updates the parts of a batch. The entry `coalesced` has their state, or the counters."""
    batches = {entry.launch: entry for entry in entries if entry.name == "coalesced"}
    last_p2p = {entry.process_group[0]: entry.p2p_seq_id for entry in entries}

    def is_finished(entry: _Entry) -> bool:
        if entry.is_finished or entry.launch in batches:
            return entry.is_finished or batches[entry.launch].is_finished
        if not (entry.is_p2p and entry.is_on_device and (status := statuses.get(entry.process_group[0]))):
            return False
        counts_p2p = status.last_enqueued_collective == last_p2p[entry.process_group[0]]
        return status.is_idle or (counts_p2p and entry.p2p_seq_id <= status.last_completed_collective)

    return [entry for entry in entries if not is_finished(entry)]


def _operation(entry: _Entry, group: Group) -> Operation:
    members, peer = ranks_in(group.ranks), _PEER.search(entry.profiling_name)  # it counts within the group
    own = (
        frame for frame in entry.frames if frame.filename.endswith(".py") and is_users_file(frame.filename)
    )
    elements, dtype = sum(map(prod, entry.input_sizes)), "".join(entry.input_dtypes[:1])
    return Operation(
        group=entry.process_group[0],
        name=storable(entry.name),
        number=None if entry.is_p2p else entry.collective_seq_id,
        is_p2p=entry.is_p2p,
        peer=members[int(peer[1])] if peer and int(peer[1]) < len(members) else None,
        size=agreed_size(entry.name, elements, storable(dtype)) if dtype else "",
        is_on_device=entry.is_on_device,
        is_started=entry.state == "started",
        where=next((Line(storable(one.filename), one.line, storable(one.name)) for one in own), None),
    )
