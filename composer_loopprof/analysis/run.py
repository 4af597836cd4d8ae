"""A run, read from its folder: what the report's sections are made from."""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from ..store.folder import RunFolder
from ..store.runs import Run
from ..text import ranges
from ..traces.collectives import Series
from ..traces.digest import Digest
from .collectives import Match, match_collectives
from .ranks import peers_of
from .status import launch_statuses
from .streams import Stream, streams_of

# Wraps the walk over the ranks, which takes a while when there are many.
Progress = Callable[[list[int]], Iterable[int]]


class RunData:
    """One rank's streams and digests, and what the other ranks add. The default is the lowest rank."""

    def __init__(self, folder: RunFolder, run: Run, rank: int | None, progress: Progress = iter) -> None:
        self.folder, self.run, self.attempts = folder, run, run.by_rank()
        self.ranks = list(self.attempts)
        self.rank = min(self.ranks) if rank is None else rank
        if self.rank not in self.ranks:
            raise ValueError(f"the run has no record of rank {rank}; it has {ranges(self.ranks)}")
        # Before the record, which is then whole if the job is said to have ended.
        self.statuses = launch_statuses(run.launches[-1], is_copy=folder.is_copy)
        self.warnings: dict[int, list[str]] = {}
        self.streams = self.streams_of_rank(self.rank)
        self.peers = (
            peers_of(self.streams, self.ranks, self._each_rank(progress)) if len(self.ranks) > 1 else {}
        )
        self.notes = folder.notes(run)
        self.digests = {stream.name: self._digest(stream.name) for stream in self.streams}
        self.collectives = {stream.name: self._collectives(stream.name) for stream in self.streams}

    def streams_of_rank(self, rank: int) -> list[Stream]:
        record = self.folder.record(self.attempts[rank])
        self.warnings[rank] = record.warnings
        return streams_of(record)

    def _each_rank(self, progress: Progress) -> Iterator[list[Stream]]:
        return (
            self.streams if rank == self.rank else self.streams_of_rank(rank) for rank in progress(self.ranks)
        )

    def _digest(self, stream: str) -> Digest:
        stored = [note.digest for note in self.notes if (note.rank, note.stream) == (self.rank, stream)]
        return Digest.merge(msgspec.convert(stored, list[Digest]))

    def _collectives(self, stream: str) -> list[Match]:
        return match_collectives(
            (note.rank, msgspec.convert(note.digest.get("collectives", []), list[Series]))
            for note in self.notes
            if note.stream == stream
        )
