"""A running job's link to `loopprof status` and `loopprof capture`."""

import sys
from pathlib import Path
from typing import Literal

from ...phases import PHASES
from ...store import live
from ...store.live import CHECKPOINT, CaptureRequest, Heartbeat
from ...store.names import RECORDS, is_url
from ...text import storable
from ...tracing.requests import TraceRequest
from .. import clock
from ..hangs.alarm import Alarm
from ..hangs.standstill import StandstillWatch, work_named
from ..process_life import uncaught_error
from ..recording import Recording
from .base import Collector, CollectorContext

TICKS_PER_HEARTBEAT = 2
STACK_AFTER_S = 1.0
STALE_AFTER_S = 60
_LINE_UP_NS = 2 * 10**9


class HeartbeatWriter(Collector):
    name = "heartbeat"
    interval_s = 1.0

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._attempt, self._tracer = context.attempt, context.tracer
        folder = Path(self._attempt.destination)
        self._heartbeat = live.heartbeat_path(folder / RECORDS / self._attempt.record.name)
        self._requests = live.request_path(folder)
        self._state: Literal["running", "finished", "failed"] = "running"
        self._calls_ended = 0
        self._request_id = ""
        self._trace_request: TraceRequest | None = None
        self._earlier = ("", 0, 0)  # the stream, step and time of the last heartbeat
        self._watch = StandstillWatch(context.faults)
        self._alarm = Alarm(self._attempt)

    def start(self, recording: Recording) -> None:
        self._recording, self._state, self._ticks = recording, "running", 0
        self._watch.begin_call()

    def stop(self, succeeded: bool) -> None:
        self._state = "finished" if succeeded else "failed"
        self._calls_ended += 1
        if not succeeded:
            error = sys.exc_info()[1]
            self._watch.note_failure(uncaught_error() if error is None else error, self._steps_done())

    def tick(self) -> None:
        beat = self._beat()
        if not is_url(self._attempt.destination) and self._attempt.opened.wait(1):
            self._exchange(beat)
        self._alarm.check(beat)

    def _exchange(self, beat: Heartbeat) -> None:
        try:
            if not self._ticks:
                self._requests.open("a").close()
            if self._trace_request or self._state != "running" or self._ticks % TICKS_PER_HEARTBEAT == 0:
                live.rewrite(self._heartbeat, beat)
            if self._state == "running":
                self._look_for_request()
        except OSError as error:
            if not self._attempt.remote:  # such a mount may well take no heartbeats
                self.context.faults.storage(self._attempt.shown_folder, error)
        self._ticks += 1

    def _look_for_request(self) -> None:
        asked, written = live.read(self._requests, CaptureRequest) or (None, 0.0)
        if self._trace_request and (asked is None or asked.id != self._request_id):
            self._trace_request.withdraw()
            self._trace_request = None
        if asked is None or asked.id == self._request_id:
            return
        self._request_id, header = asked.id, self._attempt.header
        # Both times are the file system's, so the nodes' clocks do not matter.
        is_fresh = written > max(self._attempt.created, self._heartbeat.stat().st_mtime - STALE_AFTER_S)
        if is_fresh and asked.launch == header.launch and header.rank in asked.ranks:
            deadline = clock.now() + _LINE_UP_NS
            self._trace_request = TraceRequest(asked.reason, asked.steps, None, asked.start, deadline)
            self._tracer.requests.append(self._trace_request)

    def _beat(self) -> Heartbeat:
        current, now = self._recording.current, clock.now()
        beat = Heartbeat(
            state=self._state,
            stream=storable(current.name),
            step=current.row.step,
            traces=self._tracer.rank_traces,
            request=self._request_id,
            calls_ended=self._calls_ended,
        )
        if beat.state == "running":
            name, step, time = self._earlier
            if name == current.name and now > time:
                beat.steps_per_s = max(0, beat.step - step) / (now - time) * 1e9
            self._earlier = (current.name, beat.step, now)
            self._locate(beat)
        else:
            self._watch.describe_end(beat)
        # In this order: a request is done only once its last cycle is with the saver.
        is_traced = not self._trace_request or self._trace_request.is_done
        beat.is_served = is_traced and not self._tracer.saver.holds(f"request {self._request_id}")
        return beat

    def _locate(self, beat: Heartbeat) -> None:
        """Adds the span that the loop is in, and what it waits for if that has lasted a while."""
        timeline = self.context.timeline
        thread, label, since = timeline.thread, timeline.top.label, timeline.since
        if thread is None:
            beat.span = "saving traces"
            return
        place = f"{label.name} at {label.event}" if label.event else label.name
        place = {"pass": "between steps", "step": "other"}.get(label.kind, place)
        marked = [(span.start, span.label.name) for span in list(timeline.open_markers)]
        since, marker = max([(since, ""), *marked])
        beat.span = f"{place} > {marker}" if marker else place
        beat.span_s = max(0.0, (clock.now() - since) / 1e9)
        current, steps = self._recording.current, self._steps_done()
        beat.is_starting = not (steps or self._calls_ended or current.step)
        work = CHECKPOINT if PHASES[label.phase] == "checkpoint" else work_named(f"{marker} {current.name}")
        self._watch.look(beat, thread if beat.span_s > STACK_AFTER_S else None, since, steps, work)

    def _steps_done(self) -> int:
        return sum(list(self._recording.steps.values())) + sum(one.steps for one in self._recording.passes[:])
