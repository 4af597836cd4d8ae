"""TensorBoard's log folder: the run folders in it, and each one's page, kept until its record changes."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..store.names import RECORDS, TRACES, is_inside, is_url
from ..summary import analyse, failed
from ..text import storable
from ..traces.folder import holds_traces, traces_in
from ..views.html.data import packed, page_data
from ..views.html.traces import TraceLink, Unreadable, refusal, trace_links

_SEARCH_EVERY_S = 5
# A large log folder is searched less often, so that searching takes at most this share of the time.
_SEARCH_SHARE = 0.02
_DOWNLOAD_EVERY_S = 30


@dataclass(frozen=True)
class Page:
    """One run's page, packed, and the traces that it offers."""

    version: str
    content: bytes
    folder: Path
    cycles: dict[str, TraceLink]

    def _cycle(self, key: str) -> TraceLink:
        cycle = self.cycles.get(key)
        # Checked again, because a link may have taken the file's place since the page was made.
        if not (cycle and cycle.path and cycle.path.exists() and is_inside(cycle.path, self.folder)):
            raise FileNotFoundError("The run folder does not have that trace any more.")
        return cycle

    def drawing(self, key: str) -> bytes:
        try:
            return packed(self._cycle(key).read()[0])
        except (Unreadable, FileNotFoundError) as error:
            return packed({"absence": str(error)})

    def trace(self, key: str) -> bytes:
        try:
            return packed(self._cycle(key).read()[1])
        except Unreadable as error:
            raise FileNotFoundError(error) from None


class LogFolder:
    """Finds run folders and makes their pages. A URL is one run folder, as searching a bucket is billed."""

    def __init__(self, location: str) -> None:
        self._location = os.path.expanduser(location)
        self._found: dict[str, str] = {}
        self._next_search = float("-inf")
        self._search_lock = threading.Lock()
        self._lock = threading.Lock()
        self._cached_page = lru_cache(maxsize=8)(self._page)

    def run_folders(self) -> dict[str, str]:
        """The run folders by name, the most recently started first."""
        with self._search_lock:
            if (began := time.monotonic()) >= self._next_search:
                self._found = {name: folder for _, name, folder in sorted(self._search(), reverse=True)}
                self._next_search = began + max(_SEARCH_EVERY_S, (time.monotonic() - began) / _SEARCH_SHARE)
            return self._found

    def _search(self) -> Iterator[tuple[str, str, str]]:
        """Yields each run folder's latest start time, name and location. Follows no link.

        A folder of plain traces counts as one, unless it lies inside one. It has no start time.
        """
        if is_url(self._location):
            yield "", ".", self._location
            return
        runs: set[Path] = set()
        for name, children, files in os.walk(self._location):
            folder = Path(name)
            if RECORDS in children and any((folder / RECORDS).glob("*.record")):
                runs.add(folder)
                children[:] = [child for child in children if child != TRACES]
            stamps = [file.partition("-")[2] for file in files if file.endswith(".record")]
            if stamps and name != self._location and folder.name == RECORDS:
                yield max(stamps), storable(folder.parent.relative_to(self._location)), str(folder.parent)
            elif runs.isdisjoint((folder, *folder.parents)) and holds_traces(folder, files):
                yield "", storable(folder.relative_to(self._location)), name

    def page(self, name: str, run: int | None, rank: int | None) -> Page:
        folder = self.run_folders().get(name)
        if folder is None or not (is_url(folder) or is_inside(Path(folder), Path(self._location))):
            raise FileNotFoundError("The log folder has no such run folder.")
        with self._lock:  # a long run's record is large, so one is read at a time
            return self._cached_page(folder, run, rank, _version(folder))

    def _page(self, folder: str, run: int | None, rank: int | None, version: str) -> Page:
        try:
            if reason := refusal(folder):
                raise ValueError(reason)
            analysis = analyse(folder, run, rank)
        except Exception as error:  # the reader gets a notice, and can choose another run
            analysis = failed(error)
        cycles = trace_links(analysis.report)
        data = {**page_data(analysis, cycles), "version": version}
        return Page(version, packed(data), Path(folder), {cycle.id: cycle for cycle in cycles})


def _version(folder: str) -> str:
    if is_url(folder):
        return str(int(time.time() / _DOWNLOAD_EVERY_S))
    sizes = []
    with suppress(OSError), os.scandir(Path(folder, RECORDS)) as entries:
        sizes = [(e.name, e.stat().st_size) for e in entries if e.name.endswith((".record", ".cycles"))]
    with suppress(OSError):
        sizes += [(path.name, path.stat().st_size) for path in traces_in(Path(folder))]
    return hashlib.sha256(repr(sorted(sizes)).encode()).hexdigest()[:16]
