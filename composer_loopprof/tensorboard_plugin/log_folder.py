"""TensorBoard's log folder: the run folders in it, and each one's page, kept until its record changes."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from ..store.chunks import ChunkCache
from ..store.names import RECORDS, TRACES, is_inside, is_url
from ..text import storable
from ..traces.folder import holds_traces, traces_in
from .page import Page

_SEARCH_EVERY_S = 5
# A large log folder is searched less often, so that searching takes at most this share of the time.
_SEARCH_SHARE = 0.02
_DOWNLOAD_EVERY_S = 30


class LogFolder:
    """Finds run folders and makes their pages. A URL is one run folder, as searching a bucket is billed."""

    def __init__(self, location: str) -> None:
        self._location = os.path.expanduser(location)
        self._found: dict[str, str] = {}
        self._next_search = float("-inf")
        self._search_lock = threading.Lock()
        self._lock = threading.Lock()
        self._cached_page = lru_cache(maxsize=8)(partial(Page, self._location, ChunkCache()))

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

    def page(self, name: str, started: str, rank: int | None) -> Page:
        folder = self.run_folders().get(name)
        if folder is None or not (is_url(folder) or is_inside(Path(folder), Path(self._location))):
            raise FileNotFoundError("The log folder has no such run folder.")
        with self._lock:  # a long run's record is large, so one is read at a time
            version = _version(folder)
            page = self._cached_page(folder, started, rank, version)
            if state := page.new_state():
                return self._cached_page(folder, started, rank, f"{version} {state}")
            return page


def _version(folder: str) -> str:
    if is_url(folder):
        return str(int(time.time() / _DOWNLOAD_EVERY_S))
    files = []
    with suppress(OSError):  # one that is being deleted
        records = (path for path in Path(folder, RECORDS).glob("*") if path.suffix in (".record", ".cycles"))
        for path in (*records, *traces_in(Path(folder))):
            status = path.stat()
            files.append((path.name, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()[:16]
