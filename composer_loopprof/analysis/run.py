"""A run, read from its folder: what the report's sections are made from."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import cast

from ..store.folder import RunFolder
from ..store.names import snapshot_path
from ..store.runs import Run
from ..store.schema import Header
from ..text import ranges
from ..traces.digest import Digest
from ..traces.stored import added_up, collectives_of
from .collectives import Match, match_collectives
from .hangs import hang_of
from .memory.readings import Readings, readings_of
from .ranks import peers_of
from .report import ErrorRow
from .shortage import Shortage, shortage_in_record
from .status import launch_statuses
from .streams import Stream, streams_of

# Wraps the walk over the ranks, which takes a while when there are many.
Progress = Callable[[list[int]], Iterable[int]]


class RunData:
    """One rank's streams and digests, and what the other ranks add. The default is the lowest rank."""

    def __init__(
        self,
        folder: RunFolder,
        run: Run,
        rank: int | None,
        progress: Progress = iter,
        reads_traces: bool = True,
    ) -> None:
        self._traces_folder = folder.path if reads_traces else None
        self.folder, self.run, self.attempts = folder, run, run.by_rank()
        self.ranks = list(self.attempts)
        self._ranks_by_node = Counter(attempt.header.node for attempt in run.launches[-1])
        self.rank = min(self.ranks) if rank is None else rank
        if self.rank not in self.ranks:
            raise ValueError(f"the run has no record of rank {rank}; it has {ranges(self.ranks)}")
        # Before the record, which is then whole if the job is said to have ended.
        self.statuses = launch_statuses(run.launches[-1], is_copy=folder.is_copy)
        self.hang = hang_of(self.statuses)
        self.warnings: dict[int, list[str]] = {}
        self.memory_readings: dict[int, Readings] = {}
        self._errors: dict[int, tuple[float, ErrorRow]] = {}  # by rank, with the time
        self._shortages: dict[int, tuple[float, Shortage]] = {}  # the same
        self.streams = self.streams_of_rank(self.rank)
        self.peers = (
            peers_of(self.streams, self.ranks, self._each_rank(progress)) if len(self.ranks) > 1 else {}
        )
        self.notes = folder.notes(run)
        self.digests = {stream.name: self._digest(stream.name) for stream in self.streams}
        self.collectives = {stream.name: self._collectives(stream.name) for stream in self.streams}

    def streams_of_rank(self, rank: int) -> list[Stream]:
        record = self.folder.record(self.attempts[rank])
        self._count_ranks_of_node(record.header)
        self.warnings[rank], self.memory_readings[rank] = record.warnings, readings_of(record)
        last, streams = record.attempts[-1], streams_of(record)
        if not any(attempt.header is last.header for attempt in self.run.launches[-1]):
            return streams
        ended = last.header.started + (last.error.time if last.error else last.end - last.start)
        if last.error:
            error = {key: last.error.details["error"].get(key) for key in ErrorRow.__annotations__}
            self._errors[rank] = (ended, cast(ErrorRow, error))
        is_gone = any(one.state == "gone" and one.attempt.header.rank == rank for one in self.statuses)
        if shortage := shortage_in_record(record, streams, is_gone):
            self._shortages[rank] = (ended, shortage)
        return streams

    @property
    def shortage(self) -> Shortage | None:
        """The first lack of memory that ended a rank, unless another error came before it."""
        ended, shortage = min(self._shortages.values(), key=lambda timed: timed[0], default=(0.0, None))
        return shortage if all(ended <= time for time, _ in self._errors.values()) else None

    @property
    def snapshot(self) -> Path | None:
        """The snapshot of the GPU's allocator that the newest attempt saved, if traces may be read."""
        path = snapshot_path(self.attempts[self.rank][-1].path)
        return path if self._traces_folder and path.is_file() else None

    @property
    def error(self) -> ErrorRow | None:
        """What ended the job. Of several ranks' errors it is the first, since the others follow from that."""
        return min(self._errors.values(), key=lambda timed: timed[0])[1] if self._errors else None

    def _count_ranks_of_node(self, header: Header) -> None:
        """Ranks that were started by hand each take their node for their own. The others' records tell."""
        if header.machine.get("local_world_size") == 1:
            header.machine["local_world_size"] = max(1, self._ranks_by_node[header.node])

    def _each_rank(self, progress: Progress) -> Iterator[list[Stream]]:
        return (
            self.streams if rank == self.rank else self.streams_of_rank(rank) for rank in progress(self.ranks)
        )

    def _digest(self, stream: str) -> Digest:
        notes = [note for note in self.notes if (note.rank, note.stream) == (self.rank, stream)]
        return added_up(notes, self._traces_folder)

    def _collectives(self, stream: str) -> list[Match]:
        notes = [note for note in self.notes if note.stream == stream]
        return match_collectives((note.rank, collectives_of(note, self._traces_folder)) for note in notes)
