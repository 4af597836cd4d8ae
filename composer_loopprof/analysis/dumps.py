"""The report on a folder of flight recorder dumps."""

from pathlib import Path

from ..store.communication import Communication, Operation, ranks_in
from ..store.dumps import read_dump
from ..store.flight_recorder import communication_in, last_retired
from .findings import find
from .findings.base import Context
from .hangs import hang_in
from .ranks import name_ranks
from .report import empty_report
from .results import Analysis
from .run import Progress
from .waits import find_blockage


def analyse_dumps(location: str, paths: dict[int, Path], progress: Progress = iter) -> Analysis:
    """Raises ValueError if no dump can be read; otherwise those that cannot are listed under `damage`."""
    ranks: dict[int, Communication] = {}
    retired: dict[int, Operation] = {}
    damage = []
    for rank in progress(list(paths)):
        try:
            dump = read_dump(paths[rank])
            ranks[rank] = communication_in(dump)
        except ValueError as error:
            damage.append(str(error))
            continue
        if last := last_retired(dump, ranks[rank].groups):
            retired[rank] = last
    if not ranks:
        raise ValueError(damage[0])
    if not any(one.pending for one in ranks.values()):
        _add_timeouts(ranks, retired)
    context = Context([], {}, {})
    if blockage := find_blockage(ranks):
        context.hang = hang_in(blockage)
    pairs = find(context)
    listed = {group.ranks for one in ranks.values() for group in one.groups.values()}
    lacking = sorted({rank for text in listed for rank in ranks_in(text)} - set(ranks))
    report = empty_report([f"There is no dump of {name_ranks(lacking)}."] if lacking else [])
    report["findings"], report["damage"] = [row for _, row in pairs], damage
    report["hang"] = context.hang.row if context.hang else None
    return Analysis(
        report, [finding for finding, _ in pairs], dumps=(location, sorted(ranks)), hang=context.hang
    )


def _add_timeouts(ranks: dict[int, Communication], retired: dict[int, Operation]) -> None:
    """A collective that has ended although a member never entered it has timed out."""
    least: dict[str, int] = {}
    for one in ranks.values():
        for name, group in one.groups.items():
            if group.entered is not None:
                least[name] = min(group.entered, least.get(name, group.entered))
    for rank, last in retired.items():
        if last.number and last.number > least[last.group]:
            ranks[rank].pending.append(last)
