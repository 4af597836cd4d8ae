"""A folder of plain trace files, as torch.profiler's users have them: any ranks, any cycles, no record."""

import gc
import heapq
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..store.folder import NoRecord, RunFolder
from ..store.names import RECORDS
from ..text import counted
from .digest import Digest, digest
from .pieces import read_tree
from .repairs import STEP
from .step_lengths import step_lengths
from .trace_file import as_text, gunzipped, is_json
from .tree import Tree

_HEAD_BYTES = 2**16
_FILES_TRIED = 8
_ENDINGS = (".json", ".json.gz")
_TELLING_NAME = re.compile("trace|prof|rank")
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,9})", re.IGNORECASE)
# torch's tensorboard_trace_handler writes <worker>.<time>.pt.trace.json.
_AFTER_WORKER = re.compile(r"(\.\d+)?(\.pt\.trace)?\.json(\.gz)?$")
_NUMBERS = re.compile(r"[0-9a-f-]{8,}|\d+")  # with times and random ids


@dataclass
class DigestedFile:
    """One trace file. `rank` is None if neither the trace nor its name tells it."""

    path: str
    rank: int | None
    world_size: int
    steps: list[int]
    digest: Digest
    step_lengths: list[float]

    @property
    def worker(self) -> str:
        """The part of its name that all of a process's traces share."""
        return _AFTER_WORKER.sub("", Path(self.path).name)

    @property
    def card(self) -> str | None:
        return self.digest.gpu_detail.device_name if self.digest.gpu_detail else None


def by_job(files: list[DigestedFile]) -> list[list[DigestedFile]]:
    """Groups traces by the job that wrote them, the largest group first.

    A job has one world size. Each of its ranks keeps its card, and names its traces alike but for numbers.
    """

    def family(file: DigestedFile) -> str:
        # Workers without a rank are never added up, so their names may differ.
        return "" if file.rank is None else _NUMBERS.sub("", file.worker)

    jobs = _grouped(files, lambda file: file.world_size)
    for key in (lambda file: file.card, family):
        parted = []
        for job in jobs:
            ranks = _grouped(job, lambda file: file.rank)
            parted += _grouped(job, key) if any(len(set(map(key, own))) > 1 for own in ranks) else [job]
        jobs = parted
    return sorted(jobs, key=lambda job: (-len(job), job[0].path))


def _grouped(files: list[DigestedFile], key: Callable[[DigestedFile], object]) -> list[list[DigestedFile]]:
    groups: dict[object, list[DigestedFile]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return list(groups.values())


def traces_or_runs(location: str) -> list[str] | RunFolder:
    """Finds what the user has named: a trace, a folder's traces, or a run folder. Raises ValueError."""
    path = os.path.expanduser(location)
    if os.path.isfile(path):
        return [path]
    if traces := [str(trace) for trace in traces_in(Path(path))]:
        return traces
    try:
        return RunFolder(location)
    except NoRecord as error:
        below = next((folder for folder in sorted(Path(path).glob("*/")) if any(traces_in(folder))), None)
        rule = "a trace is a .json or .json.gz file with traceEvents, and an archive must be unpacked first"
        raise ValueError(f"{error} and no trace; {f'did you mean {below}?' if below else rule}") from None


def traces_in(folder: Path) -> Iterator[Path]:
    """Yields the trace files that lie directly in a folder, by name. A run folder has none."""
    if not any((folder / RECORDS).glob("*.record")):
        yield from filter(_is_trace, sorted([*folder.glob("*.json"), *folder.glob("*.json.gz")]))


def holds_traces(folder: Path, names: list[str]) -> bool:
    """Tells from the likeliest few of a folder's files, since a data set may have millions."""
    candidates = (name for name in names if name.endswith(_ENDINGS))
    likeliest = heapq.nsmallest(_FILES_TRIED, candidates, key=lambda name: not _TELLING_NAME.search(name))
    return any(_is_trace(folder / name) for name in likeliest)


def _is_trace(path: Path) -> bool:
    """Goes by the name or else by the first bytes, since other JSON files often lie beside traces."""
    try:
        if not path.is_file() or ".pt.trace." in path.name:
            return path.is_file()
        with path.open("rb") as file:
            head = gunzipped(file).read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        head = b""
    if not is_json(head):  # a damaged trace is named in the report, or its rank would vanish without a word
        return bool(_TELLING_NAME.search(path.name))
    return bool(re.search('"traceEvents"|"deviceProperties"', as_text(head)))


@contextmanager
def _without_collections() -> Iterator[None]:
    """Nodes form no cycles, and each full collection would go through lists of millions of them."""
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
    tree = read_tree(path)
    found = digest(tree)
    if not (found.steps or found.operators or found.kernels or found.collectives):
        raise ValueError(f"{path} cannot be read as a trace: {_why_nothing_is_known(tree)}")
    names = (step.name.removeprefix(STEP) for step in tree.steps)
    steps = sorted(int(name) for name in names if re.fullmatch(r"\d{1,18}", name))
    rank = _number(tree.header, "rank")
    if rank is None and (named := _RANK_IN_NAME.search(Path(path).name)):
        rank = int(named[1])
    return DigestedFile(path, rank, _number(tree.header, "world_size") or 1, steps, found, step_lengths(tree))


def _why_nothing_is_known(tree: Tree) -> str:
    if tree.spans:
        return (
            f"it holds {counted(len(tree.spans), 'span')}, but none of torch.profiler's steps, operators or "
            "kernels. Perfetto can show another tool's trace"
        )
    return "it holds no spans"


def _number(header: dict[str, object], key: str) -> int | None:
    for about in (header.get("loopprof"), header.get("distributedInfo")):
        if isinstance(about, dict) and type(number := about.get(key)) is int and 0 <= number < 10**7:
            return number
    return None
