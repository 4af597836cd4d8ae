"""Where each rank of a job is, from its heartbeat."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from ..store import frames, live
from ..store.live import STUCK_AFTER_S, Heartbeat
from ..store.runs import AttemptFile, storage_time
from ..store.schema import Chunk
from ..store.upgrade import has_known_state

# Heartbeats come every 2 s. A process that holds the GIL, or is suspended, sends none.
SILENT_AFTER_S = 10
# When one rank raises, its launcher kills the others, so `failed` is nearer to the cause than `gone`.
BY_URGENCY = ("failed", "gone", "silent", "stuck", "running", "finished")
LIVE = ("running", "stuck", "silent")
_STATE_AFTER: dict[str, Literal["running", "finished", "failed"]] = {
    "began": "running",
    "finished": "finished",
    "failed": "failed",
}


@dataclass(frozen=True)
class RankStatus:
    attempt: AttemptFile
    state: str  # running, stuck, silent, finished, failed or gone
    beat: Heartbeat
    age_s: float
    is_spied_on: bool = False  # whether its stack was read from outside, as it sends no heartbeat

    @property
    def is_live(self) -> bool:
        return self.state in LIVE


def statuses(attempts: Iterable[AttemptFile], stuck_after_s: float = float("inf")) -> list[RankStatus]:
    """The state of each attempt of one run folder, by rank."""
    found, now = [], None
    for attempt in attempts:
        now = now or storage_time(attempt.path.parent)
        path = live.heartbeat_path(attempt.path)
        # Twice, in case the first read met a write.
        read = live.read(path, Heartbeat) or live.read(path, Heartbeat)
        beat, written = read or _from_the_record(attempt)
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


def launch_statuses(attempts: list[AttemptFile], is_copy: bool = False) -> list[RankStatus]:
    """Gives the statuses that a report shows, or none where they would be a guess.

    A copy from remote storage has neither heartbeats nor ages.
    """
    if not any(has_known_state(one.path, one.header) for one in attempts):
        return []
    found = statuses(attempts, STUCK_AFTER_S)
    return [] if is_copy and any(status.is_live or status.state == "gone" for status in found) else found


def job_state(ranks: list[RankStatus]) -> str | None:
    """Gives the most urgent of the ranks' states: running, stuck, finished, failed or gone."""
    state = min((rank.state for rank in ranks), key=BY_URGENCY.index, default=None)
    return "stuck" if state == "silent" else state


def _from_the_record(attempt: AttemptFile) -> tuple[Heartbeat, float]:
    """Stands in for a heartbeat, which some storage does not take."""
    file = attempt.path.stat()
    return _last_word(attempt.path, file.st_size), file.st_mtime


@lru_cache(maxsize=4096)
def _last_word(record: Path, size: int) -> Heartbeat:
    """Reads how a record's last call ended. `size` only keys the cache."""
    beat = Heartbeat(state="running")
    with suppress(frames.DamagedFile, OSError):  # the report names the damage
        for event in (event for chunk in frames.read(record, Chunk) for event in chunk.events):
            beat.state = _STATE_AFTER.get(event.kind, beat.state)
    return beat
