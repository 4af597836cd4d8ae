"""The one line that a job which hangs writes to its own log, since nobody may be watching."""

from contextlib import suppress

from ...analysis.hangs import Hang, hang_of
from ...analysis.status import RankStatus, statuses
from ...faults import Faults
from ...store.attempt import Attempt
from ...store.live import Heartbeat
from ...store.runs import AttemptFile, find_runs
from ...text import duration

LOG_AFTER_S = 120.0
# Judging a job takes a read of every rank's heartbeat, so only its first few ranks do that.
_JUDGES = 4


class Alarm:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._has_logged = False
        self._judged_at_s = 0.0

    def check(self, beat: Heartbeat) -> None:
        seconds = beat.standstill.seconds if beat.standstill and beat.state == "running" else 0.0
        if seconds < self._judged_at_s:
            self._judged_at_s = 0.0
        if self._has_logged or seconds < max(LOG_AFTER_S, 1.5 * self._judged_at_s):
            return
        self._judged_at_s = seconds
        with suppress(OSError, ValueError):  # the record's writer warns of the storage
            if hang := self._own_hang(beat) if self._attempt.remote else self._jobs_hang():
                self._has_logged = True
                command = f"loopprof status {self._attempt.shown_folder}"
                more = "" if self._attempt.remote else f" For the stacks, run: {command}"
                # Not the run's own Faults, whose warnings stay in the report of a job that recovers.
                Faults().warn(
                    "hang", f"the job has been stuck for {duration(seconds)}. {hang.text}{more}", command
                )

    def _jobs_hang(self) -> Hang | None:
        """Gives the hang to the lowest rank that can still speak."""
        own = self._attempt
        for run in find_runs(own.folder, lambda damage: None) if own.header.rank < _JUDGES else ():
            if any(attempt.path == own.record for attempt in run.launches[-1]):
                ranks = statuses(run.launches[-1])
                lowest = next((one.attempt.path for one in ranks if one.state == "running"), None)
                return hang_of(ranks) if lowest == own.record else None
        return None

    def _own_hang(self, beat: Heartbeat) -> Hang | None:
        """Without a shared folder, a wait for other ranks cannot be told from their long work."""
        hang = hang_of(
            [RankStatus(AttemptFile(self._attempt.record, self._attempt.header), "stuck", beat, 0.0)]
        )
        return None if hang is None or hang.blockage else hang
