"""A run folder, local or remote, opened for reading."""

import os
import tempfile
from pathlib import Path

from ..masking import masked_text
from .chunks import ChunkCache
from .names import RECORDS, is_url, shown_location
from .reader import Record, read_notes, read_record
from .remote import check_url, download_records
from .runs import AttemptFile, Run, find_runs
from .schema import CycleNote

# Of one rank. Reading takes about five times as much memory.
MAX_RECORD_BYTES = 2 * 10**9


class NoRecord(ValueError):
    """A local folder holds no run, and none lies near it."""


class RunFolder:
    """The runs in a folder. Raises ValueError if there is none; lesser damage is listed in `damage`."""

    def __init__(
        self,
        location: str,
        local: Path | None = None,
        only_rank: int | None = None,
        cache: ChunkCache | None = None,
    ) -> None:
        self._url, self.location = location.rstrip("/"), shown_location(location)
        self.is_remote = is_url(location)
        self.is_copy = self.is_remote and local is None
        self._cache = None if self.is_copy else cache  # each copy has a new path
        self.damage: list[str] = []
        self.path = local or (self._download() if self.is_remote else Path(os.path.expanduser(location)))
        if not self.path.is_dir():
            raise ValueError(
                f"{self.location} {'is not a folder' if self.path.exists() else 'does not exist'}"
            )
        # What the paths of its traces start with.
        self.shown = self.location.rstrip("/") if self.is_remote else str(self.path.absolute())
        self.runs = find_runs(self.path, self._note_damage, only_rank)
        if not self.runs:
            raise ValueError(self.damage[0]) if self.damage else self._no_record()

    def _download(self) -> Path:
        check_url("the folder", self.location)
        self._copy = tempfile.TemporaryDirectory(prefix="loopprof-")
        try:
            download_records(self._url, Path(self._copy.name))
        except FileNotFoundError:
            raise ValueError(f"{self.location} holds no run record") from None
        except Exception as error:  # each file system has its own
            raise ValueError(f"{self.location} cannot be read: {masked_text(str(error))}") from None
        return Path(self._copy.name)

    def _no_record(self) -> ValueError:
        nearby = [*self.path.absolute().parents[:2], *sorted(self.path.glob("*/"))]
        found = next((folder for folder in nearby if any((folder / RECORDS).glob("*.record"))), None)
        problem = f"{self.location} holds no run record"
        return ValueError(f"{problem}; did you mean {found}?") if found else NoRecord(problem)

    def _note_damage(self, line: str) -> None:
        if line not in self.damage:
            self.damage.append(line)

    def run(self, number: int | None = None) -> Run:
        """Picks a run, counted from 1 and oldest first. The default is the newest."""
        if number is not None and not 1 <= number <= len(self.runs):
            raise ValueError(f"{self.location} has no run {number}; its newest is run {len(self.runs)}")
        return self.runs[-1 if number is None else number - 1]

    def record(self, attempts: list[AttemptFile]) -> Record:
        """Reads one rank's attempts as one record."""
        if sum(attempt.path.stat().st_size for attempt in attempts) > MAX_RECORD_BYTES:
            limit = f"the limit of {MAX_RECORD_BYTES // 10**6:,} MB"
            raise ValueError(f"a rank's record in {self.location} is larger than {limit}")
        return read_record(attempts, self._note_damage, self._cache)

    def notes(self, run: Run) -> list[CycleNote]:
        return [
            note for attempts in run.by_rank().values() for note in read_notes(attempts, self._note_damage)
        ]

    def locate(self, note: CycleNote) -> str | None:
        """Where a cycle's trace is; None if it has been removed."""
        if self.is_remote and not Path(note.path).is_absolute():
            return f"{self._url}/{note.path}"
        path = (self.path / note.path).absolute()
        return str(path) if path.exists() else None
