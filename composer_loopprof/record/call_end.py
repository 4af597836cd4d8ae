"""The end of a call: waiting for its files within a deadline, and stopping the attempt's parts."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..calls import is_clean_exit
from ..faults import ignoring
from ..schedule import AutoSchedule, as_cyclic
from ..settings import Settings
from ..text import counted
from . import clock
from .attempt_parts import AttemptParts
from .last_words import explain_lack_of_memory
from .process_life import note_call_ended
from .recording import Recording

# The longest that a call's end waits for its files.
FILES_TIMEOUT_S = 300
# A job that failed or was told to stop waits less. Schedulers often kill it after 30 s.
FILES_TIMEOUT_AFTER_ERROR_S = 20
# Storage that takes longer than this for a small write is taken to hang.
STORAGE_TIMEOUT_S = 30

# Prints a call's closing table. Its last argument is false if the storage hangs.
Announce = Callable[[AttemptParts, Recording, bool], None]


class CallEnd:
    """Ends one call. `announce` prints the closing table, off the training thread."""

    def __init__(self, parts: AttemptParts, recording: Recording, announce: Announce) -> None:
        self._parts, self._recording, self._announce = parts, recording, announce
        self._deadline = 0.0

    def run(self, error: BaseException | None, close_recording: Callable[[], dict[str, Any] | None]) -> None:
        """Closes the recording, which gives the error's description, and then waits for the files.

        A signal's exception cuts the waiting short, and nothing of ours stays hooked.
        """
        parts, succeeded, described, began = self._parts, error is None, None, clock.now()
        gets_table = succeeded or is_clean_exit(error)  # some scripts end a short run with `sys.exit(0)`
        self._wait_at_most(FILES_TIMEOUT_S if succeeded else FILES_TIMEOUT_AFTER_ERROR_S)
        try:
            described, began = close_recording(), clock.now()
            if succeeded:
                self._warn_if_never_active()
            if parts.writer.flush(self._storage_timeout_s()):
                parts.saver.wait(self._left_s)
            else:
                self._wait_at_most(0)
        except BaseException:
            succeeded = gets_table = False
            self._wait_at_most(1)
            parts.tracer.end_cycle(is_whole=False)
            raise
        finally:
            self._stop_parts(succeeded, gets_table, described, began)

    def _wait_at_most(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def _left_s(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _storage_timeout_s(self) -> float:
        """Gives the limit for one small write. Even after a long wait for traces, that gets a second."""
        return min(STORAGE_TIMEOUT_S, max(1.0, self._left_s()))

    def _stop_parts(
        self, succeeded: bool, gets_table: bool, error: dict[str, Any] | None, began: int
    ) -> None:
        """Stops the collectors, writes the record's end, prints the closing table and ends the threads."""
        parts, writer = self._parts, self._parts.writer
        with ExitStack() as threads:
            for stop in (writer.stop, parts.saver.stop, *(thread.stop for thread in parts.threads.values())):
                threads.callback(stop)
            for collector in reversed(parts.collectors):
                # One that has not started, or only in part, may have nothing to stop.
                guard = parts.faults.guard(f"the {collector.name}")
                with guard if parts.has_started else ignoring(Exception):
                    collector.stop(succeeded)
            writer.end_gap()
            flushed = writer.add_overhead(began)
            writer.add_event("finished" if succeeded else "failed", error=error)
            has_answered = writer.flush(self._storage_timeout_s())
            is_at_hand = has_answered and parts.attempt.is_in_place
            is_told = has_answered and not parts.settings.quiet
            explain = partial(explain_lack_of_memory, parts.attempt) if is_told else None
            note_call_ended(parts.attempt.record if is_at_hand else None, writer.origin, explain)
            if has_answered:
                parts.saver.upload_last_files(self._left_s())
                for collector, thread in parts.threads.items() if parts.has_started else ():
                    thread.run(collector.tick, self._storage_timeout_s())
            if gets_table and self._recording.steps.total() and parts.attempt.header.rank == 0:
                announce = partial(self._announce, parts, self._recording, has_answered)
                if has_answered:
                    writer.run(announce, self._storage_timeout_s())
                else:
                    announce()
            if has_answered:
                writer.add_overhead(flushed)
                writer.flush(self._storage_timeout_s())

    def _warn_if_never_active(self) -> None:
        parts, recording, tracer = self._parts, self._recording, self._parts.tracer
        is_silent_by_choice = not tracer.rank_traces or parts.settings.trace_streams == frozenset()
        if recording.steps.total() and not (is_silent_by_choice or tracer.has_tried or tracer.slowdown):
            reason = _why_never_active(parts.settings, set(recording.steps), recording.longest_traced_pass)
            parts.faults.warn(
                "inactive", f"no trace was saved, because the schedule never became active: {reason}."
            )


def _why_never_active(settings: Settings, streams: set[str], longest_traced_pass: int | None) -> str:
    if longest_traced_pass is None:
        wanted, found = ", ".join(sorted(settings.trace_streams or ())), ", ".join(sorted(streams))
        return f"trace_streams names {wanted or 'no stream'}, and this call ran {found}"
    batches = counted(longest_traced_pass, "batch")
    if isinstance(settings.schedule, AutoSchedule):
        return (
            f"auto_schedule traces after {AutoSchedule.FIRST_STEP} steps, once start-up and compiles are "
            "over and any GPU has caught up with a step"
        )
    if cyclic := as_cyclic(settings.schedule):
        before = cyclic.steps_before_trace
        return (
            f"skip_first + wait + warmup take the first {before} of each epoch, and the longest had {batches}"
        )
    return f"it returned only SKIP or WARMUP; the longest epoch had {batches}"
