"""Device time. The host runs ahead of a GPU, so its timers blame whichever phase happens to wait.

A CUDA event goes into the stream at each change of phase or callback. The time between two of them is
what the GPU spent on that part's work, or waiting for it. They are read later, and only once they are done.
Set against the host's time between the same two events, it also shows how far the GPU is behind.
"""

from collections import defaultdict, deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import add
from typing import Any

import torch

from ...phases import PHASES
from ...store.schema import BETWEEN_STEPS, COMPILED, FIRST_IN_PASS, HOST_PACED
from ...tracing.headroom import Headroom
from .. import clock
from ..passes import Pass
from ..recording import Recording
from ..timeline import Row, Span
from .base import Collector, CollectorContext

MAX_PENDING_EVENTS = 20_000
_NO_CALLBACK = -1
_DATA = PHASES.index("data")


@dataclass
class _RowTimes:
    """The device seconds of one row that have been read so far."""

    phases: list[float] = field(default_factory=lambda: [0.0] * len(PHASES))
    callbacks: dict[int, float] = field(default_factory=dict)  # by label
    headroom: Headroom = field(default_factory=Headroom)
    # Known once the row has ended.
    pass_: Pass | None = None
    flags: int = 0
    position: int = 0
    data_wait_s: float = 0.0  # on the host

    def add(self, phase: int, callback: int, seconds: float) -> None:
        self.phases[phase] += seconds
        if callback != _NO_CALLBACK:
            self.callbacks[callback] = self.callbacks.get(callback, 0.0) + seconds
        if self.pass_:
            self.pass_.device_totals[phase] += seconds


# An event, the host's time as it was recorded, and the row, phase and callback that the time from it on
# belongs to. No event: the row is whole.
_Entry = tuple[Any, int, _RowTimes, int, int]


class DeviceClock(Collector):
    name = "device clock"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._timeline = context.timeline
        self._stream: Any = None
        self._pool: list[Any] = []
        self._pending: deque[_Entry] = deque()
        self._last_read: _Entry | None = None
        self._open_rows: dict[int, _RowTimes] = defaultdict(_RowTimes)  # by the row's id
        self._charged: tuple[int, int, int] | None = None  # that id, the phase and the callback
        self._depth_s = 0.0  # how long the event that was read last had been in the GPU's queue
        self._unfinished_at = 0  # when the oldest pending event was last found not to be done

    def start(self, recording: Recording) -> None:
        self._recording = recording

    def use_gpu(self, device: int) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self._recording.time_row_on_device = self._row_ends
        self._timeline.watch(self)
        self._record_event()

    def stop(self, succeeded: bool) -> None:
        """Reads what the GPU has finished by now, and waits for nothing."""
        try:
            if self._pending and not torch.cuda.is_current_stream_capturing():
                self._read_finished()
        finally:
            self._release()

    def _release(self) -> None:
        """Frees the events now: left to the garbage collector, they could be freed in a forked worker."""
        self._timeline.unwatch(self)
        self._recording.time_row_on_device = None
        self._pool.clear()
        self._pending.clear()
        self._open_rows.clear()
        self._stream = self._last_read = self._charged = None

    def _record_event(self, span: Span | None = None) -> None:
        """Marks the place in the GPU's queue from which its time belongs to the innermost span."""
        top = self._timeline.top
        label, key = top.label, top.row_id
        callback = label.id if label.kind == "callback" else _NO_CALLBACK
        if (key, label.phase, callback) == self._charged:
            return
        try:
            if torch.cuda.is_current_stream_capturing():
                return
            event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
            event.record(self._stream)
            self._pending.append((event, clock.now(), self._open_rows[key], label.phase, callback))
            self._charged = (key, label.phase, callback)
            if len(self._pending) > MAX_PENDING_EVENTS:
                self._read_finished()
        except Exception as error:
            self._switch_off(error)

    entered = left = _record_event

    def _row_ends(self, pass_: Pass, row: Row, position: int) -> None:
        times = self._open_rows.pop(row.id, None)
        if times is None:
            return
        times.pass_, times.flags, times.position = pass_, row.flags, position
        times.data_wait_s = row.phases[_DATA] / 1e9
        pass_.device_totals = list(map(add, pass_.device_totals, times.phases))
        if self._charged and self._charged[0] == row.id:  # time between steps goes on in a new row
            self._charged = None
            self._record_event()
        if self._recording.time_row_on_device is None:  # that failed
            return
        self._pending.append((None, 0, times, 0, 0))
        try:
            if not torch.cuda.is_current_stream_capturing():
                self._stream = torch.cuda.current_stream(self._device)
                self._read_finished()
        except Exception as error:
            self._switch_off(error)

    def _read_finished(self) -> None:
        pending, began = self._pending, clock.now()
        # Unlike torch's other calls on an event, `query` runs on the current device, and would make a
        # context there.
        is_current = torch.cuda.current_device() == self._device
        with nullcontext() if is_current else torch.cuda.device(self._device):
            while pending and (pending[0][0] is None or pending[0][0].query()):
                entry = pending.popleft()
                if entry[0] is None:
                    self._write(entry[2])
                    continue
                if self._last_read:
                    self._add_interval(self._last_read, entry[0], entry[1])
                self._last_read = entry
        self._unfinished_at = began
        if len(pending) > MAX_PENDING_EVENTS:
            raise RuntimeError(f"the GPU is over {MAX_PENDING_EVENTS:,} events behind")

    def _add_interval(self, start: _Entry, end: Any, end_recorded: int) -> None:
        event, recorded, times, phase, callback = start
        host_s, device_s = (end_recorded - recorded) / 1e9, max(0.0, event.elapsed_time(end) / 1000)
        self._pool.append(event)
        times.add(phase, callback, device_s)
        # The two clocks drift apart, so the depth is held between the moments at which the event was found
        # unfinished and finished.
        least_s = max(0, self._unfinished_at - end_recorded) / 1e9
        most_s = (clock.now() - end_recorded) / 1e9
        self._depth_s = min(max(self._depth_s + device_s - host_s, least_s), most_s)
        times.headroom.add(phase, host_s, device_s, self._depth_s)

    def _write(self, times: _RowTimes) -> None:
        assert times.pass_
        recording, writer, stream = self._recording, self.context.writer, times.pass_.name
        recording.device_totals[stream] = list(map(add, recording.device_totals[stream], times.phases))
        if not times.flags & BETWEEN_STEPS:
            recording.device_steps[stream] += 1
        if not times.flags:
            recording.tracer.watch_for_slowdown(stream, round(sum(times.phases) * 1e9))
        if not times.flags & (BETWEEN_STEPS | COMPILED):
            # The first batch of a pass also waits for the workers to start.
            has_waited = times.pass_.has_workers and not times.flags & FIRST_IN_PASS
            waited_s = times.data_wait_s if has_waited else 0.0
            self.context.tracer.pacing.observe_gpu(times.pass_.gap.stream, times.headroom, waited_s)
            writer.add_quantities(times.position, {HOST_PACED: times.headroom.host_paced_s})
        if times.position >= 0:
            writer.add("device", (times.position, times.phases[:]))
            for label, seconds in times.callbacks.items():
                writer.add("device_calls", (times.position, label, seconds))

    def _switch_off(self, error: Exception) -> None:
        self._release()
        self.context.faults.failed("the device clock", error, "Host times go on.")
