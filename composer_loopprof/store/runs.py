"""Finding the runs in a folder. Ranks never agree on an id, so their attempts are matched here."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ..words import storable
from . import frames
from .live import heartbeat_path
from .names import RECORDS
from .schema import Chunk, Header

# Ranks of one launch begin their first call within this time, whatever their clocks say.
_LAUNCH_WINDOW_S = 3600
_SILENCE_S = 60


@dataclass(frozen=True)
class AttemptFile:
    path: Path
    header: Header

    def is_alive(self) -> bool:
        """Whether its process still exists. On another node, that is judged by its files' age."""
        if (self.header.node, self.header.pid_space) != (node_name(), pid_space()):
            files = (path for path in (self.path, heartbeat_path(self.path)) if path.exists())
            return any(time.time() - path.stat().st_mtime < _SILENCE_S for path in files)
        try:
            process = psutil.Process(self.header.pid)
            return (
                process.create_time() <= self.header.started + 2 and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.Error:
            return False


def node_name() -> str:
    return storable(socket.gethostname())


def pid_space() -> int:
    namespace = Path("/proc/self/ns/pid")
    return namespace.stat().st_ino if namespace.exists() else 0


@dataclass
class Run:
    """A fresh start and the attempts that resumed it."""

    launches: list[list[AttemptFile]] = field(default_factory=list)

    @property
    def header(self) -> Header:
        return min((attempt.header for attempt in self.launches[-1]), key=lambda header: header.rank)

    @property
    def started(self) -> float:
        return self.launches[0][0].header.started

    def by_rank(self) -> dict[int, list[AttemptFile]]:
        attempts = defaultdict(list)
        for launch in self.launches:
            for attempt in launch:
                attempts[attempt.header.rank].append(attempt)
        return dict(sorted(attempts.items()))


def find_runs(folder: Path, on_damage: Callable[[str], None], rank: int | None = None) -> list[Run]:
    """Oldest first."""
    attempts = []
    for path in sorted(
        (folder / RECORDS).glob("rank*.record" if rank is None else f"rank{rank:05d}-*.record")
    ):
        try:
            first = next(frames.read(path, Chunk), None)
            if first is None or first.header is None:
                raise frames.DamagedFile(f"{path} is damaged: it has no header")
            attempts.append(AttemptFile(path, first.header))
        except frames.DamagedFile as error:
            on_damage(str(error))
        except OSError as error:
            on_damage(f"{path} cannot be read: {error.strerror}")
    runs: list[Run] = []
    for launch in _launches(attempts):
        if run := _resumed_by(launch[0].header, runs):
            runs.remove(run)
        else:
            run = Run()
        run.launches.append(launch)
        runs.append(run)
    return runs


def _resumed_by(header: Header, runs: list[Run]) -> Run | None:
    if not header.resumed or not runs:
        return None
    if namesakes := [run for run in runs if run.header.run_name == header.run_name]:
        return namesakes[-1]
    # Unnamed jobs get a new name at each start. But two that start from one checkpoint are two experiments.
    return None if 0 < header.first_step <= runs[-1].header.first_step else runs[-1]


def _launches(attempts: list[AttemptFile]) -> list[list[AttemptFile]]:
    alike = defaultdict(list)
    for attempt in sorted(attempts, key=lambda attempt: attempt.header.started):
        header = attempt.header
        alike[header.run_name, header.world_size, header.launch, header.resumed].append(attempt)
    launches = [launch for group in alike.values() for launch in _split(group)]
    return sorted(launches, key=lambda launch: launch[0].header.started)


def _split(attempts: list[AttemptFile]) -> list[list[AttemptFile]]:
    """A rank that shows up again means a new launch, which began after the longest pause since its last."""

    def pause_before(index: int) -> float:
        return attempts[index].header.started - attempts[index - 1].header.started

    starts = [0]
    last_seen: dict[int, int] = {}
    for index, attempt in enumerate(attempts):
        if (previous := last_seen.get(attempt.header.rank, -1)) >= starts[-1]:
            starts.append(max(range(previous + 1, index + 1), key=pause_before))
        elif index and pause_before(index) > _LAUNCH_WINDOW_S:
            starts.append(index)
        last_seen[attempt.header.rank] = index
    return [attempts[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
