"""Device time. The host runs ahead of a GPU, so its timers blame whichever phase happens to wait.

A CUDA event goes into the stream at each change of phase or callback. The time between two of them is
what the GPU spent on that part's work, or waiting for it. They are read later, and only once they are done.
"""

from collections import deque
from contextlib import nullcontext
from operator import add
from typing import Any

import torch

from ...phases import PHASES
from ...store.schema import BETWEEN_STEPS
from ..passes import Pass
from ..recording import Recording
from ..timeline import Row, Span
from .base import Collector, Context

MAX_PENDING_EVENTS = 20_000
_NO_CALLBACK = -1


class _RowTimes:
    """The device seconds of one row that have been read so far."""

    __slots__ = ("callbacks", "flags", "host_totals", "pass_", "phases", "position")

    def __init__(self, host_totals: list[int]) -> None:
        self.host_totals = host_totals  # held, so that its id stays this row's
        self.phases = [0.0] * len(PHASES)
        self.callbacks: dict[int, float] = {}  # by label
        # Known once the row has ended.
        self.pass_: Pass | None = None
        self.flags = self.position = 0

    def add(self, phase: int, callback: int, seconds: float) -> None:
        self.phases[phase] += seconds
        if callback != _NO_CALLBACK:
            self.callbacks[callback] = self.callbacks.get(callback, 0.0) + seconds
        if self.pass_:
            self.pass_.device_totals[phase] += seconds


# An event, with the row, phase and callback that the time from it on belongs to. No event: the row is whole.
_Entry = tuple[Any, _RowTimes, int, int]


class DeviceClock(Collector):
    name = "device clock"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._timeline = context.timeline
        self._stream: Any = None
        self._pool: list[Any] = []
        self._pending: deque[_Entry] = deque()
        self._last_read: _Entry | None = None
        self._open_rows: dict[int, _RowTimes] = {}  # by the id of their host totals
        self._charged: tuple[int, int, int] | None = None  # that id, the phase and the callback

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
        label, key = top.label, id(top.phase_totals)
        callback = label.id if label.kind == "callback" else _NO_CALLBACK
        if (key, label.phase, callback) == self._charged:
            return
        try:
            if torch.cuda.is_current_stream_capturing():
                return
            event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
            event.record(self._stream)
            if key not in self._open_rows:
                self._open_rows[key] = _RowTimes(top.phase_totals)
            self._pending.append((event, self._open_rows[key], label.phase, callback))
            self._charged = (key, label.phase, callback)
            if len(self._pending) > MAX_PENDING_EVENTS:
                self._read_finished()
        except Exception as error:
            self._switch_off(error)

    entered = left = _record_event

    def _row_ends(self, pass_: Pass, row: Row, host_totals: list[int], position: int) -> None:
        times = self._open_rows.pop(id(host_totals), None)
        if times is None:
            return
        times.pass_, times.flags, times.position = pass_, row.flags, position
        pass_.device_totals = list(map(add, pass_.device_totals, times.phases))
        if self._charged and self._charged[0] == id(host_totals):  # time between steps goes on in a new row
            self._charged = None
            self._record_event()
        if self._recording.time_row_on_device is None:  # that failed
            return
        self._pending.append((None, times, 0, 0))
        try:
            if not torch.cuda.is_current_stream_capturing():
                self._stream = torch.cuda.current_stream(self._device)
                self._read_finished()
        except Exception as error:
            self._switch_off(error)

    def _read_finished(self) -> None:
        pending = self._pending
        # Unlike torch's other calls on an event, `query` runs on the current device, and would make a
        # context there.
        is_current = torch.cuda.current_device() == self._device
        with nullcontext() if is_current else torch.cuda.device(self._device):
            while pending and (pending[0][0] is None or pending[0][0].query()):
                entry = pending.popleft()
                if entry[0] is None:
                    self._write(entry[1])
                    continue
                if self._last_read:
                    earlier, times, phase, callback = self._last_read
                    times.add(phase, callback, max(0.0, earlier.elapsed_time(entry[0]) / 1000))
                    self._pool.append(earlier)
                self._last_read = entry
        if len(pending) > MAX_PENDING_EVENTS:
            raise RuntimeError(f"the GPU is over {MAX_PENDING_EVENTS:,} events behind")

    def _write(self, times: _RowTimes) -> None:
        assert times.pass_
        recording, writer, stream = self._recording, self.context.writer, times.pass_.name
        recording.device_totals[stream] = list(map(add, recording.device_totals[stream], times.phases))
        if not times.flags & BETWEEN_STEPS:
            recording.device_steps[stream] += 1
        if not times.flags:
            recording.watch_for_slowdown(stream, round(sum(times.phases) * 1e9))
        if times.position >= 0:
            writer.add("device", (times.position, times.phases[:]))
            for label, seconds in times.callbacks.items():
                writer.add("device_calls", (times.position, label, seconds))

    def _switch_off(self, error: Exception) -> None:
        self._release()
        self.context.faults.failed("the device clock", error, "Host times go on.")
