"""The files of one rank's attempt at a run, as the training process writes them."""

import threading
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from ..faults import Faults
from . import frames
from .live import request_path
from .names import RECORDS, absolute, is_url, shown_location, snapshot_path
from .remote import RemoteFolder, with_local_copy
from .schema import Chunk, Header

UPLOAD_EVERY_S = 30
# A record is uploaded whole, so a large one goes less often.
UPLOAD_BYTES_PER_S = 100_000
MAX_UNWRITTEN_BYTES = 64 * 10**6


class Attempt:
    """Storage can hang, so the constructor touches none, and the methods are for background threads.

    A folder that cannot be appended to, such as a URL, is written locally and copied to `remote`.
    """

    def __init__(self, folder: str, header: Header, faults: Faults, directory: str = ".") -> None:
        self.header = header
        self.shown_folder = shown_location(folder)
        self.destination = folder if is_url(folder) else absolute(folder, directory)
        self.folder = Path(self.destination)
        self.remote: RemoteFolder | None = None
        self.created = 0.0  # by the file system's clock
        self.opened = threading.Event()
        stamp = datetime.fromtimestamp(header.started, timezone.utc).strftime("%Y%m%dT%H%M%S%f")
        self.name = f"rank{header.rank:05d}-{stamp}"
        self._faults = faults
        self._size = 0
        self._unwritten = bytearray()
        self._uploaded_at = float("-inf")
        self._least_pause_s = UPLOAD_EVERY_S

    @property
    def record(self) -> Path:
        return self.folder / RECORDS / f"{self.name}.record"

    @property
    def is_full(self) -> bool:
        """Whether so much waits for the storage to come back that no more should be added."""
        return len(self._unwritten) >= MAX_UNWRITTEN_BYTES

    @property
    def is_in_place(self) -> bool:
        """Whether all that was added is in the run folder's own file, which can be appended to."""
        return self.opened.is_set() and self.remote is None and not self._unwritten

    def shown(self, path: Path) -> str:
        """Gives a path as the user would type it."""
        if not path.is_relative_to(self.folder):
            return str(path)
        return f"{self.shown_folder.rstrip('/')}/{path.relative_to(self.folder).as_posix()}"

    def add(self, chunk: Chunk) -> None:
        """Queues a chunk. None is ever dropped, since later ones refer to its names."""
        self._unwritten += frames.frame(chunk)

    def write(self) -> bool:
        """Writes what is queued, and tells whether that worked. If not, it stays queued."""
        try:
            if not self.opened.is_set():
                self._open()
            frames.write_at(self.record, self._size, self._unwritten)
        except OSError as error:
            self._faults.storage(self.shown_folder, error)
            return False
        self._size += len(self._unwritten)
        self._unwritten.clear()
        return True

    def _open(self) -> None:
        if self.remote is None and (is_url(self.destination) or not self._create_in_place()):
            self.remote = with_local_copy(self.destination)
            self.folder = self.remote.local
        if self.remote:
            self._create()
        status = self.record.stat()
        self._size, self.created = status.st_size, status.st_mtime
        self.opened.set()

    def _create(self) -> None:
        self.record.parent.mkdir(parents=True, exist_ok=True)
        self.record.unlink(missing_ok=True)  # left by a try that failed
        frames.create(self.record, Chunk(header=self.header))

    def _create_in_place(self) -> bool:
        try:
            self._create()
        except OSError:  # it may pass, and then the record should be as fresh there as any other
            self._least_pause_s = 0
            return False
        try:
            frames.append(self.record, Chunk())
        except OSError:
            with suppress(OSError):
                self.record.unlink()
            return False
        return True

    def write_snapshot(self, content: bytes) -> None:
        """Saves a snapshot of the GPU's allocator beside the record, in place of an earlier one."""
        path = snapshot_path(self.record)
        try:
            path.with_suffix(".part").write_bytes(content)
            path.with_suffix(".part").replace(path)
        except OSError as error:
            self._faults.storage(self.shown_folder, error)
        else:
            if self.remote:
                self.upload(path)

    def remove(self) -> None:
        """Removes the record and the files beside it, and the folders that this leaves empty."""
        with suppress(OSError):
            for path in self.record.parent.glob(f"{self.name}.*"):
                path.unlink()
                if self.remote:
                    with suppress(Exception):  # each file system has its own
                        self.remote.remove(path)
            if not any(self.record.parent.glob("*.record")):
                request_path(self.folder).unlink(missing_ok=True)
            self.record.parent.rmdir()
            self.folder.rmdir()

    def upload_record_if_due(self) -> None:
        pause = max(self._least_pause_s, self._size / UPLOAD_BYTES_PER_S)
        if self.remote and self.opened.is_set() and time.monotonic() - self._uploaded_at > pause:
            self.upload_record()

    def upload_record(self) -> bool:
        """Copies the record and the notes on its cycles to `remote`, and tells whether that worked."""
        self._uploaded_at = time.monotonic()
        paths = (self.record, self.record.with_suffix(".cycles"))
        return all(self.upload(path) for path in paths if self.remote and path.exists())

    def upload(self, path: Path) -> bool:
        """Copies a file of the local folder to `remote`, and tells whether that worked."""
        assert self.remote
        try:
            self.remote.upload(path)
        except Exception as error:  # each file system has its own
            self.warn_of_upload(f"in an upload: {error}")
            return False
        return True

    def warn_of_upload(self, problem: str) -> None:
        if self.remote is None:
            self._faults.storage(self.shown_folder, problem)
        elif not self.remote.is_closed:
            self._faults.warn(
                "upload",
                f"cannot write to {self.shown_folder} ({problem}). Training goes on. The run is kept in "
                f"{self.remote.local} until an upload works; older traces may be lost.",
            )
