"""Two runs of which one waited more for a core, because other processes had it."""

from collections.abc import Sequence

from ..cpu import cpu_use
from ..findings.cpu import STARVED_SHARE, lost_share
from ..results import Analysis
from ..streams import Stream
from .series import Change, judged

# A smaller difference, as a share of the time, is left to the noise.
_UNEQUAL = 0.05
# A job also loses its caches to its neighbours, and its threads wait for each other.
_MARGIN = 2.0
# With fewer cores' worth of other work, the machine is free.
_FEW_STRANGERS = 0.2


def weigh_load(compared: Change, streams: Sequence[Stream], sides: Sequence[Analysis]) -> None:
    """Adds the `load` to a compared stream, and takes back its verdicts if that could explain them."""
    a, b = map(_waiting_share, streams, sides)
    is_unequal = a is not None and b is not None and abs(b - a) >= _UNEQUAL
    compared["load"] = {"a": a, "b": b} if is_unequal or max(a or 0, b or 0) >= STARVED_SHARE else None
    if not compared["load"] or abs((b or 0) - (a or 0)) < _UNEQUAL:
        return
    by_load, measured = _slowdown(compared["load"]), 1 + judged(compared)["change"]
    if by_load < 1:
        by_load, measured = 1 / by_load, 1 / measured
    if compared["verdict"] == "same" or 1 < measured <= 1 + _MARGIN * (by_load - 1):
        compared["cause"] = None
        for row in (compared, *compared["phases"].values(), *compared["callbacks"]):
            row["verdict"] = judged(row)["verdict"] = "unknown"


def added_by_load(compared: Change) -> float:
    """Gives the share of A's time that B may have lost to a higher load."""
    return max(0.0, _slowdown(compared["load"]) - 1) if compared["load"] else 0.0


def _slowdown(load: dict[str, float | None]) -> float:
    """Gives B's time over A's, by the waits alone. A run without readings may have had a free machine."""
    return (1 - (load["a"] or 0)) / (1 - (load["b"] or 0))


def _waiting_share(stream: Stream, side: Analysis) -> float | None:
    """Gives the share of the time that waiting for a core took, less what the job does to itself."""
    if (use := cpu_use(stream)) is None:
        return None
    if any(one.kind == "cpu_starved" and one.subject in ("threads", "quota") for one in side.findings):
        return 0.0
    lost = lost_share(stream, use)
    # Its own threads and workers cause the wait only as far as they ask for more cores than it has,
    asked = use.loop.asked + use.threads.asked + use.workers.asked
    excess = max(0.0, 1 - min(use.cores, stream.cores) / asked) if asked else 0.0
    # and only as far as they, and the node's other ranks, are what runs in the loop's place.
    own = use.own * (stream.record.header.machine.get("local_world_size") or 1)
    if use.busy - own < _FEW_STRANGERS:  # the kernel may well put a worker on the loop's core
        return 0.0
    strangers = max(0.0, use.busy - own) / max(use.busy - use.loop.running, 1e-9)
    return max((lost - excess) / (1 - excess), lost * min(1.0, strangers))
