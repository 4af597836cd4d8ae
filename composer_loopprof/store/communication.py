"""What one rank has entered and not finished in its process groups. Heartbeats and dumps both give this."""

import re
from functools import lru_cache

from msgspec import Struct

MOST_RANKS = 1_000_000


class Line(Struct, frozen=True):
    """A line of the user's code."""

    file: str
    line: int
    function: str


class Operation(Struct, frozen=True, omit_defaults=True):
    """A collective, a send or a receive that a rank has entered and not finished."""

    group: str
    name: str = ""  # empty if only counts tell of it
    number: int | None = None  # among its group's collectives, from 1
    is_p2p: bool = False
    peer: int | None = None  # the global rank at the other end, if that is known
    size: str = ""  # empty unless all ranks must agree on it
    is_on_device: bool = False  # if so, it is only queued, and the host has gone on
    is_started: bool = False  # known only where torch times its collectives
    where: Line | None = None


class Group(Struct, omit_defaults=True):
    title: str
    ranks: str  # such as "0-3, 8"; empty if they are not known
    entered: int | None = None  # the number of the last collective
    counted: int | None = None  # the same, by a counter that sends and receives may also move
    has_p2p: bool = False
    is_recorded: bool = False  # by the flight recorder, so all that is unfinished is listed


class Communication(Struct, omit_defaults=True):
    groups: dict[str, Group] = {}  # by torch's name, which all members share
    pending: list[Operation] = []  # oldest first
    # The collective that the running call starts from C++, such as DDP's in backward. Its group is unknown.
    implied: str = ""


@lru_cache(maxsize=4096)
def ranks_in(text: str) -> tuple[int, ...]:
    """Reads a list such as `0-3, 8` or `[0, 4]`."""
    ranks: list[int] = []
    for first, last in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text):
        ranks += range(int(first), int(last or first) + 1)
        if len(ranks) > MOST_RANKS:
            raise ValueError(f"a process group has more than {MOST_RANKS:,} ranks")
    return tuple(ranks)


def collective_name(name: str) -> str:
    """Gives one name for the spellings of torch's functions and backends, such as `_all_gather_base`."""
    if name.endswith("barrier"):
        return "barrier"
    name = re.sub(r"^_|(_base|_into_tensor|_tensor|_single|_oop)$", "", name)
    return re.sub(r"^all(reduce|gather)", r"all_\1", name).replace("alltoall", "all_to_all")


def agreed_size(name: str, elements: int, dtype: str) -> str:
    """Describes a collective's input, if that must be alike on all ranks."""
    is_alike = name in ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
    return f"{elements:,} x {dtype}" if is_alike else ""
