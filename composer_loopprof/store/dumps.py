"""A folder of flight recorder dumps, one for each rank, under whatever names their job gave them."""

import heapq
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from .communication import MOST_RANKS
from .flight_recorder import Dump, as_dump
from .names import RECORDS
from .pickles import MAX_PICKLE_BYTES, is_pickle, read_pickle

_HEAD_BYTES = 2**16
_FILES_TRIED = 32
_NUMBER = re.compile(r"\d+")
_RANK = re.compile(r"rank[-_=]?(\d+)", re.IGNORECASE)
_TELLING_NAME = re.compile("dump|trace|rank|nccl|flight")


def is_dump(path: Path) -> bool:
    """Goes by the first bytes. A trace of torch.profiler's also has `pg_config`, but is never a pickle."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if head.lstrip().startswith(b"{"):
                return (
                    bool(re.search(rb'"(pg_status|collective_seq_id)"', head)) and b"traceEvents" not in head
                )
            return is_pickle(path) and bool(re.search(rb"pg_config|pg_status|collective_seq_id", head))
    return False


def dumps_in(folder: Path) -> dict[int, Path]:
    """Finds a folder's dumps, by rank. A run folder has none. Raises ValueError if ranks cannot be told."""
    if not folder.is_dir() or any((folder / RECORDS).glob("*.record")):
        return {}
    names = sorted(os.listdir(folder))
    # A data set may have millions of files.
    likeliest = heapq.nsmallest(_FILES_TRIED, names, key=lambda name: not _TELLING_NAME.search(name))
    if not any(is_dump(folder / name) for name in likeliest):
        return {}
    whole = {name for name in names if is_dump(folder / name)}
    # One that a kill has cut short is still known by its name.
    patterns = {_NUMBER.sub("0", name) for name in whole}
    names = [name for name in names if _NUMBER.sub("0", name) in patterns]
    return {rank: folder / name for rank, name in sorted(zip(_ranks(names, folder), names, strict=True))}


def _ranks(names: list[str], folder: Path) -> list[int]:
    """A dump does not hold its rank. That is the number after `rank`, or the last that tells all apart."""
    readings = [[_RANK.findall(name)[-1:] for name in names]]
    numbers = [_NUMBER.findall(name)[::-1] for name in names]
    readings += [[own[at : at + 1] for own in numbers] for at in range(len(numbers[0]))]
    for reading in readings:
        ranks = [int(found[0]) for found in reading if found and int(found[0]) < MOST_RANKS]
        if len(set(ranks)) == len(names):
            return ranks
    raise ValueError(
        f"the names of the flight recorder dumps in {folder} do not tell their ranks apart; keep one dump "
        "for each rank there, with its rank at the end of its name"
    )


def read_dump(path: Path) -> Dump:
    """Reads a dump in a pickle or in JSON. Raises ValueError if it cannot."""
    try:
        content = read_pickle(path) if is_pickle(path) else _read_json(path)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    try:
        return as_dump(content)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as a flight recorder dump: {error}") from None


def _read_json(path: Path) -> object:
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_PICKLE_BYTES // 10**6:,} MB for a dump")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError(f"{path} cannot be read: it is cut short or damaged") from None
