"""A running call's link to `loopprof status` and `loopprof capture`. All of it is off the training thread."""

import sys
import traceback
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ..faults import Faults
from ..store import live
from ..store.attempt import Attempt
from ..store.live import CaptureRequest, Heartbeat
from ..words import storable
from . import clock
from .call import Call
from .demands import Demand
from .exporter import Exporter

TICKS_PER_HEARTBEAT = 2
STACK_AFTER_S = 1.0
STALE_AFTER_S = 60
_LINE_UP_NS = 2 * 10**9
_STACK_FRAMES = 40
_PACKAGE = str(Path(__file__).parents[1])


class Pulse:
    """Lives for one attempt."""

    def __init__(
        self, attempt: Attempt, exporter: Exporter, markers: Mapping[str, Any], traces: bool, faults: Faults
    ) -> None:
        self._attempt, self._exporter, self._markers = attempt, exporter, markers
        self._traces, self._faults = traces, faults
        self._heartbeat = live.heartbeat_path(attempt.record)
        self._requests = live.request_path(attempt.record.parents[1])
        self._request_id = ""
        self._demand: Demand | None = None
        self._ticks = 0
        self._earlier = ("", 0, 0)  # the stream, step and time of the last heartbeat
        try:
            self._requests.open("a").close()
        except OSError as error:
            faults.storage(attempt.shown_folder, error)

    def tick(self, call: Call) -> None:
        self._ticks += 1
        self._look_for_request(call)
        if self._demand or self._ticks % TICKS_PER_HEARTBEAT == 0:
            self.beat(call, "running")

    def _look_for_request(self, call: Call) -> None:
        request, written = live.read(self._requests, CaptureRequest) or (None, 0.0)
        if self._demand and (request is None or request.id != self._request_id):
            self._demand.withdraw()
            self._demand = None
        if request is None or request.id == self._request_id:
            return
        self._request_id, header = request.id, self._attempt.header
        # Both times are the file system's, so the nodes' clocks do not matter.
        is_fresh = written > max(self._attempt.created, self._heartbeat.stat().st_mtime - STALE_AFTER_S)
        if is_fresh and request.launch == header.launch and header.rank in request.ranks:
            self._demand = Demand(
                request.reason, request.steps, None, request.start, clock.now() + _LINE_UP_NS
            )
            call.tracer.demands.append(self._demand)

    def beat(self, call: Call, state: Literal["running", "finished", "failed"]) -> None:
        stream, now = call.current, clock.now()
        beat = Heartbeat(state=state, stream=storable(stream.name), step=stream.row.step, traces=self._traces)
        if state == "running":
            name, step, time = self._earlier
            if name == stream.name and now > time:
                beat.steps_per_s = max(0, beat.step - step) / (now - time) * 1e9
            self._earlier = (stream.name, beat.step, now)
            self._locate(call, beat)
        saver = self._exporter.saver
        beat.request = self._request_id
        # In this order: a demand is done only once its last cycle is with the saver.
        beat.is_served = (not self._demand or self._demand.is_done) and not (
            saver and saver.holds(f"request {self._request_id}")
        )
        try:
            live.rewrite(self._heartbeat, beat)
        except OSError as error:
            self._faults.storage(self._attempt.shown_folder, error)

    def _locate(self, call: Call, beat: Heartbeat) -> None:
        timeline = call.timeline
        thread, account, since = timeline.thread, timeline.top.account, timeline.since
        label = f"{account.name} at {account.event}" if account.event else account.name
        label = {"pass": "between steps", "step": "other"}.get(account.kind, label)
        marked = [(start, m.name) for m in list(self._markers.values()) for start in m.starts_on(thread)]
        since, marker = max([(since, ""), *marked])
        beat.span = f"{label} > {marker}" if marker else label
        beat.span_s = max(0.0, (clock.now() - since) / 1e9)
        if beat.span_s > STACK_AFTER_S and (frame := sys._current_frames().get(thread or 0)):
            places = ((frame.f_code, line) for frame, line in traceback.walk_stack(frame))
            lines = (
                storable(f"{code.co_filename}:{line} in {code.co_name}")
                for code, line in places
                if not code.co_filename.startswith(_PACKAGE)
            )
            beat.stack = list(islice(lines, _STACK_FRAMES))[::-1]
