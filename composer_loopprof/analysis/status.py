"""Where each rank of a job is, from its heartbeat."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..store import live
from ..store.live import Heartbeat
from ..store.runs import AttemptFile, storage_time

# Heartbeats come every 2 s. A process that holds the GIL, or is suspended, sends none.
SILENT_AFTER_S = 10


@dataclass(frozen=True)
class RankStatus:
    attempt: AttemptFile
    state: str  # running, stuck, silent, finished, failed or gone
    beat: Heartbeat
    age_s: float

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "stuck", "silent")


def statuses(attempts: Iterable[AttemptFile], stuck_after_s: float = float("inf")) -> list[RankStatus]:
    """The state of each attempt of one run folder, by rank."""
    found, now = [], None
    for attempt in attempts:
        now = now or storage_time(attempt.path.parent)
        path = live.heartbeat_path(attempt.path)
        # Twice, in case the first read met a write.
        read = live.read(path, Heartbeat) or live.read(path, Heartbeat)
        beat, written = read or (Heartbeat(state="running"), attempt.path.stat().st_mtime)
        age = max(0.0, now - written)
        state: str = beat.state
        if state == "running" and not attempt.is_alive(now):
            state = "gone"
        elif state == "running" and age > SILENT_AFTER_S:
            state = "silent"
        elif state == "running" and beat.span_s > stuck_after_s:
            state = "stuck"
        found.append(RankStatus(attempt, state, beat, age))
    return sorted(found, key=lambda status: status.attempt.header.rank)
