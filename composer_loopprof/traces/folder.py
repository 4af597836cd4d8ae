"""A folder of plain trace files, as torch.profiler's users have them: any ranks, any cycles, no record."""

import gc
import gzip
import heapq
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..store.names import RECORDS
from .digest import Digest, digest_with_steps
from .pieces import read_for_digest
from .repairs import STEP

_HEAD_BYTES = 2**16
_FILES_TRIED = 8
_TELLING_NAME = re.compile("trace|prof|rank")
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,9})", re.IGNORECASE)
# torch's tensorboard_trace_handler writes <worker>.<time>.pt.trace.json.
_AFTER_WORKER = re.compile(r"(\.\d+)?(\.pt\.trace)?\.json(\.gz)?$")


@dataclass
class DigestedFile:
    """One trace file. `rank` is None if neither the trace nor its name tells it."""

    path: str
    rank: int | None
    world_size: int
    steps: list[int]
    digest: Digest

    @property
    def worker(self) -> str:
        """The part of its name that all of a process's traces share."""
        return _AFTER_WORKER.sub("", Path(self.path).name)


def traces_in(folder: Path) -> Iterator[Path]:
    """Yields the trace files that lie directly in a folder, by name. A run folder has none."""
    if not any((folder / RECORDS).glob("*.record")):
        yield from filter(_is_trace, sorted([*folder.glob("*.json"), *folder.glob("*.json.gz")]))


def holds_traces(folder: Path, names: list[str]) -> bool:
    """Tells from the likeliest few of a folder's files, since a data set may have millions."""
    candidates = (name for name in names if name.endswith((".json", ".json.gz")))
    likeliest = heapq.nsmallest(_FILES_TRIED, candidates, key=lambda name: not _TELLING_NAME.search(name))
    return any(_is_trace(folder / name) for name in likeliest)


def _is_trace(path: Path) -> bool:
    """Goes by the name or else by the first bytes, since other JSON files often lie beside traces."""
    try:
        if not path.is_file() or ".pt.trace." in path.name:
            return path.is_file()
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return False
    return b'"traceEvents"' in head or b'"deviceProperties"' in head


@contextmanager
def _without_collections() -> Iterator[None]:
    """Events form no cycles, and each full collection would go through lists of millions of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def digest_file(path: str) -> DigestedFile:
    """Reads one trace. Raises ValueError if it cannot."""
    trace = read_for_digest(path)
    digest, spans = digest_with_steps(trace)
    names = (step.name.removeprefix(STEP) for step in spans)
    steps = sorted(int(name) for name in names if re.fullmatch(r"\d{1,18}", name))
    rank = _number(trace.header, "rank")
    if rank is None and (named := _RANK_IN_NAME.search(Path(path).name)):
        rank = int(named[1])
    return DigestedFile(path, rank, _number(trace.header, "world_size") or 1, steps, digest)


def _number(header: dict[str, object], key: str) -> int | None:
    for about in (header.get("loopprof"), header.get("distributedInfo")):
        if isinstance(about, dict) and type(number := about.get(key)) is int and 0 <= number < 10**7:
            return number
    return None
