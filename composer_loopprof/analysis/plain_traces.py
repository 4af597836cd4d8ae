"""Trace files that have no run record: what the report on them is made from."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ..text import counted, ranges
from ..traces.digest import Digest
from ..traces.folder import DigestedFile, digest_file
from .collectives import match_collectives
from .ranks import name_ranks


class PlainTraces:
    """One rank's traces added up, and the collectives of all ranks. The default is the lowest rank.

    Raises ValueError if no file can be read; otherwise those that cannot are listed in `damage`.
    """

    def __init__(
        self,
        location: str,
        paths: list[str],
        rank: int | None,
        progress: Callable[[list[int]], Iterable[int]] = iter,
    ) -> None:
        self.location = location
        self.damage: list[str] = []
        self.warnings: list[str] = []
        files = []
        for index in progress(list(range(len(paths)))):
            try:
                files.append(digest_file(paths[index]))
            except ValueError as error:
                self.damage.append(str(error))
        if not files:
            raise ValueError(self.damage[0])
        self.files = self._with_ranks(files)
        self.ranks = sorted({rank for rank, _ in self.files})
        self.rank = self.ranks[0] if rank is None else rank
        if self.rank not in self.ranks:
            raise ValueError(f"{location} has no trace of rank {rank}; it has {ranges(self.ranks)}")
        self.digest = Digest.merge([file.digest for rank, file in self.files if rank == self.rank])
        self.collectives = match_collectives((rank, file.digest.collectives) for rank, file in self.files)
        missing = sorted(set(range(max(file.world_size for file in files))) - set(self.ranks))
        if missing and self.collectives:
            self.warnings.append(
                f"There is no trace of {name_ranks(missing)}, so a wait for one of them counts as transfer."
            )

    def _with_ranks(self, files: list[DigestedFile]) -> list[tuple[int, DigestedFile]]:
        """Numbers the workers whose rank is unknown, after the others."""
        known = {file.rank for file in files if file.rank is not None}
        workers = sorted({file.worker for file in files if file.rank is None})
        numbers = {worker: number for number, worker in enumerate(workers, start=max(known, default=-1) + 1)}
        if workers and len(known) + len(workers) > 1:
            first = next(file for file in files if file.rank is None and file.worker == workers[0])
            self.warnings.append(
                f"The traces of {counted(len(workers), 'worker')} do not name a rank. They are numbered by "
                f"name, from rank {numbers[workers[0]]} for {Path(first.path).name}."
            )
        return [(numbers[file.worker] if file.rank is None else file.rank, file) for file in files]
