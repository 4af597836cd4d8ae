"""Finding the runs in a folder. Ranks never agree on an id, so their attempts are matched here."""

import os
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ..text import storable
from . import frames
from .live import heartbeat_path
from .names import RECORDS
from .schema import Chunk, Header
from .upgrade import upgraded_header

# Ranks of one launch begin their first call within this time, whatever their clocks say.
_LAUNCH_WINDOW_S = 3600
_SILENCE_S = 60


@dataclass(frozen=True)
class AttemptFile:
    path: Path
    header: Header

    @property
    def is_here(self) -> bool:
        """Whether its process id means the same to this process."""
        return (self.header.node, self.header.pid_space) == (node_name(), pid_space())

    def is_alive(self, now: float | None = None) -> bool:
        """Whether its process still exists. On another node, that is judged by its files' age."""
        if not self.is_here:
            now = now or storage_time(self.path.parent)
            files = (path for path in (self.path, heartbeat_path(self.path)) if path.exists())
            return any(now - path.stat().st_mtime < _SILENCE_S for path in files)
        try:
            process = psutil.Process(self.header.pid)
            return (
                process.create_time() <= self.header.started + 2 and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.Error:
            return False


def storage_time(folder: Path) -> float:
    """The time by the clock that dates a folder's files. For a read-only folder, by this machine's."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return time.time()


def node_name() -> str:
    return storable(socket.gethostname())


def pid_space() -> int:
    namespace = Path("/proc/self/ns/pid")
    return namespace.stat().st_ino if namespace.exists() else 0


@dataclass
class Run:
    """A fresh start and the launches that resumed or restarted it."""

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
    """Groups a folder's attempts into runs, oldest first."""
    attempts = []
    for path in sorted(
        (folder / RECORDS).glob("rank*.record" if rank is None else f"rank{rank:05d}-*.record")
    ):
        with frames.until_damage(path, on_damage):
            first = next(frames.read(path, Chunk), None) if path.is_file() else None
            if first is None or first.header is None:
                raise frames.DamagedFile(f"{path} is damaged: it has no header")
            attempts.append(AttemptFile(path, upgraded_header(first.header)))
    runs: list[Run] = []
    for launch in _launches(attempts):
        # What the same processes did before they resumed looked like a fresh start, and is none.
        evaluation = runs.pop().launches if runs and _evaluated_first(launch, runs[-1]) else []
        if run := _continued_by(launch, runs):
            runs.remove(run)
        else:
            run = Run()
        run.launches += [*evaluation, launch]
        runs.append(run)
    return runs


def by_command(runs: list[Run]) -> list[list[Run]]:
    """Groups runs by the command that started them, oldest first. One process's runs may stand alone."""
    commands: dict[object, list[Run]] = {}
    for run in runs:
        key = run.header.command or id(run)
        commands[key] = [*commands.pop(key, []), run]
    if len(commands) == 1 and len({run.header.pid for run in runs}) == 1:  # a script that tries variants
        return [[run] for run in runs]
    return list(commands.values())


def _evaluated_first(launch: list[AttemptFile], run: Run) -> bool:
    header = launch[0].header
    processes = {(attempt.header.node, attempt.header.pid) for attempt in run.launches[0]}
    return header.evaluated_first and (header.node, header.pid) in processes


def _continued_by(launch: list[AttemptFile], runs: list[Run]) -> Run | None:
    """The run that a launch resumes or restarts, if any."""
    if not runs:
        return None
    header = launch[0].header
    namesakes = [run for run in runs if run.header.run_name == header.run_name]
    latest = (namesakes or runs)[-1]
    # Unnamed jobs get a new name at each start. But two that start from one checkpoint are two experiments.
    is_experiment = not namesakes and 0 < header.first_step <= latest.header.first_step
    if (header.resumed and not is_experiment) or _restarts(launch, latest.launches[-1]):
        return latest
    return None


def _restarts(launch: list[AttemptFile], earlier: list[AttemptFile]) -> bool:
    """Whether a supervisor of the earlier launch started this one in its place."""
    before = {start for attempt in earlier for start in attempt.header.starts.items()}
    new = {start for attempt in launch for start in attempt.header.starts.items()} - before
    return bool({supervisor for supervisor, _ in before} & {supervisor for supervisor, _ in new})


def _launches(attempts: list[AttemptFile]) -> list[list[AttemptFile]]:
    alike = defaultdict(list)
    for attempt in sorted(attempts, key=lambda attempt: attempt.header.started):
        header = attempt.header
        alike[header.run_name, header.world_size, header.launch, header.resumed].append(attempt)
    launches = [launch for group in alike.values() for launch in _match(group) or _split(group)]
    return sorted(launches, key=lambda launch: launch[0].header.started)


def _match(attempts: list[AttemptFile]) -> list[list[AttemptFile]]:
    """Pairs each rank's nth attempt with the others', if all have as many. Clock skew cannot upset this."""
    by_rank = Run([attempts]).by_rank().values()
    if len({len(own) for own in by_rank}) > 1:
        return []
    launches = [sorted(nth, key=lambda a: a.header.started) for nth in zip(*by_rank, strict=True)]
    is_prompt = all(one[-1].header.started - one[0].header.started <= _LAUNCH_WINDOW_S for one in launches)
    return launches if is_prompt else []


def _split(attempts: list[AttemptFile]) -> list[list[AttemptFile]]:
    """Splits by time. A rank that shows up again means a new launch, begun after the longest pause."""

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
