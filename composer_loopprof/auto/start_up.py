"""Inside a script under `loopprof run`: heartbeats from before its first step, in case that never comes.

They need a record, which stands in for the real one. It is removed unless the script is killed first.
"""

import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..faults import Faults, ignoring
from ..record import process_life
from ..record.hangs.alarm import Alarm
from ..record.hangs.standstill import StandstillWatch
from ..record.launchers import own_header, placement
from ..record.sampling.thread import leave_signals_to_the_job
from ..store import frames, live
from ..store.attempt import Attempt
from ..store.names import default_run_name, fill, is_url
from ..store.schema import Chunk, Event

if TYPE_CHECKING:
    from .script import Launch

LOOK_EVERY_S = 1.0
# Most scripts reach their loop sooner, and never get such a record.
RECORD_AFTER_S = 3.0


class StartUpWatch:
    """Watches the main thread until a call is recorded. A child of the script counts once it is a rank."""

    def __init__(self, launch: "Launch", is_the_script: bool) -> None:
        self._launch, self._is_the_script = launch, is_the_script
        self._started, self._began = time.time(), time.monotonic()
        self.has_found = False  # whether this process has made a trainer or a Profiler
        self.watched = threading.main_thread().ident
        self._watch = StandstillWatch(Faults())
        self._attempt: Attempt | None = None
        self._is_over, self._is_exiting = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="loopprof-start-up", daemon=True)
        process_life.call_watchers.append(self._call_begins)
        self._pid = os.getpid()
        with ignoring(RuntimeError):  # no thread can be started
            self._thread.start()

    def _call_begins(self) -> None:
        if os.getpid() == self._pid:
            self._is_over.set()
        else:  # a fork has inherited the lines
            process_life.start_up_lines.clear()

    def close(self) -> None:
        self._is_exiting = True
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def _work(self) -> None:
        leave_signals_to_the_job()
        with Faults().guard("watching the start-up"):
            try:
                looked = time.monotonic()
                while not self._is_over.wait(LOOK_EVERY_S) and get_worker_info() is None:
                    before, looked = looked, time.monotonic()
                    self._look(looked - before)
            finally:
                self._remove()

    def _look(self, seconds: float) -> None:
        if not (self._is_the_script or (dist.is_available() and dist.is_initialized())):
            return
        age_s = time.monotonic() - self._began
        beat = live.Heartbeat(state="running", span="start-up", span_s=age_s, is_starting=True)
        self._watch.look(beat, self.watched, span=0, steps=0)
        if beat.standstill and beat.standstill.where:
            process_life.start_up_lines[beat.standstill.where] += seconds
        if age_s > RECORD_AFTER_S and not is_url(self._launch.folder):
            with suppress(OSError):  # the run itself will warn of its storage
                self._write(beat)

    def _write(self, beat: live.Heartbeat) -> None:
        place = placement()
        if place["world_size"] == 1 and self._has_busy_children():
            self._remove()
            return
        if self._attempt and self._attempt.header.world_size != place["world_size"]:
            self._remove()
        if self._attempt is None:
            attempt = self._new_attempt(place)
            attempt.record.parent.mkdir(parents=True, exist_ok=True)
            frames.create(attempt.record, Chunk(header=attempt.header))
            self._attempt, self._alarm = attempt, Alarm(attempt)
            frames.append(attempt.record, Chunk(events=[Event("began", 0.0)]))
        live.rewrite(live.heartbeat_path(self._attempt.record), beat)
        self._alarm.check(beat)

    def _has_busy_children(self) -> bool:
        """Tells whether the script has left the training to processes that it started."""
        return not os.path.exists(self._launch.nothing_found) and not self.has_found

    def _new_attempt(self, place: dict[str, int]) -> Attempt:
        header = own_header(
            place,
            run_name=default_run_name(),
            host="plain",
            started=self._started,
            resumed=False,
            machine={},
            span_cost_s=0.0,
            command=self._launch.command,
        )
        folder = fill(self._launch.folder, {**place, "run_name": header.run_name})
        return Attempt(folder, header, Faults(), self._launch.directory)

    def _remove(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt and self._is_exiting:
            attempt.remove()
        elif attempt:  # the folders stay, since a real record may be about to use them
            with suppress(OSError):
                attempt.record.unlink()
                live.heartbeat_path(attempt.record).unlink()
