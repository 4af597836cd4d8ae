"""The files of one rank's attempt at a run, as the training process sees them."""

import atexit
import shutil
import tempfile
import time
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from ..faults import Faults
from . import frames
from .cycles import JobFiles
from .names import PENDING, RECORDS, is_url
from .remote import RemoteFolder
from .schema import Chunk, Header

UPLOAD_EVERY_S = 30
# A record is uploaded whole, so a large one goes less often.
UPLOAD_BYTES_PER_S = 100_000


class Attempt:
    def __init__(self, folder: str, header: Header, faults: Faults) -> None:
        self.header = header
        self._faults = faults
        self._jobs = count()
        self._is_writable = True
        self._uploaded_at = time.monotonic()
        self.remote = RemoteFolder(folder, _scratch_folder()) if is_url(folder) else None
        # Absolute, because the job may change its directory.
        self.folder = self.remote.local if self.remote else Path(folder).expanduser().absolute()
        self.shown_folder = folder
        stamp = datetime.fromtimestamp(header.started, timezone.utc).strftime("%Y%m%dT%H%M%S%f")
        self.name = f"rank{header.rank:05d}-{stamp}"
        try:
            self._create_record(self.folder)
        except OSError as error:
            # summary() and traces that go elsewhere need not be lost as well.
            faults.storage(folder, error)
            self._create_record(_scratch_folder())

    def _create_record(self, folder: Path) -> None:
        self.record = folder / RECORDS / f"{self.name}.record"
        self.record.parent.mkdir(parents=True, exist_ok=True)
        frames.create(self.record, Chunk(header=self.header))
        self.created = self.record.stat().st_mtime

    def shown(self, path: Path) -> str:
        """A path as the user would type it."""
        if not path.is_relative_to(self.folder):
            return str(path)
        return f"{self.shown_folder.rstrip('/')}/{path.relative_to(self.folder).as_posix()}"

    def append(self, chunk: Chunk) -> None:
        try:
            if self._is_writable:
                frames.append(self.record, chunk)
        except OSError as error:
            self._is_writable = False  # nothing after a torn frame could be read
            self._faults.storage(self.shown_folder, error)

    def new_job(self) -> JobFiles:
        pending = self.record.parents[1] / PENDING
        pending.mkdir(parents=True, exist_ok=True)
        return JobFiles(pending / f"{self.name}.{next(self._jobs):06d}.job")

    def upload_record_if_due(self) -> None:
        if self.remote and self._is_writable:
            pause = max(UPLOAD_EVERY_S, self.record.stat().st_size / UPLOAD_BYTES_PER_S)
            if time.monotonic() - self._uploaded_at > pause:
                self.upload_record()

    def upload_record(self) -> None:
        self._uploaded_at = time.monotonic()
        for path in (self.record, self.record.with_suffix(".cycles")):
            if self.remote and path.exists():
                self.remote.upload(path)


def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="loopprof-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
