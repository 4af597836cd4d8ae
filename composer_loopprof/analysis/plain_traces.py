"""Trace files that have no run record: what the report on them is made from."""

from collections.abc import Callable, Iterable
from copy import copy
from pathlib import Path

from ..text import counted, ranges
from ..traces.digest import Digest
from ..traces.folder import DigestedFile, by_job, digest_file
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
        files, *other_jobs = by_job(files)
        if other_jobs:
            shown, other = Path(files[0].path).name, Path(other_jobs[0][0].path).name
            self.warnings.append(
                f"The folder holds the traces of {len(other_jobs) + 1:,} jobs, judging by their cards, world "
                f"sizes and names. This report is on the job that wrote {shown}. To see another, such as "
                f"{other}, name its file or move its traces to a folder of their own."
            )
        self.files = self._with_ranks(files)
        self.ranks = sorted({rank for rank, _ in self.files})
        self.rank = self.ranks[0] if rank is None else rank
        if self.rank not in self.ranks:
            raise ValueError(f"{location} has no trace of rank {rank}; it has {ranges(self.ranks)}")
        self.digest = self._added_up(self.rank)
        self.collectives = match_collectives((rank, file.digest.collectives) for rank, file in self.files)
        if not (self.digest.operators or self.digest.kernels):
            self.warnings.append(
                "There are steps, but no operators or kernels: torch.profiler was off, or had no activity to "
                "record. The timings of the profiler's own traces are in the report of their run folder."
            )
        missing = sorted(set(range(max(file.world_size for file in files))) - set(self.ranks))
        if missing and self.collectives:
            self.warnings.append(
                f"There is no trace of {name_ranks(missing)}, so a wait for one of them counts as transfer."
            )

    def of_rank(self, rank: int) -> "PlainTraces":
        """Gives the same traces for another rank, without reading them again."""
        other = copy(self)
        other.rank, other.digest = rank, self._added_up(rank)
        return other

    def _added_up(self, rank: int) -> Digest:
        return Digest.merge([file.digest for own, file in self.files if own == rank])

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
