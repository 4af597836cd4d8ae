"""Device time. The host runs ahead of a GPU, so its timers blame whichever phase happens to wait.

A CUDA event goes into the stream at each change of phase. The time between two of them is what the
GPU spent on that phase's work, or waiting for it. They are read later, and only once they are done.
"""

from collections import deque
from typing import Any

import torch

from ...phases import PHASES
from ..recording import Recording
from ..timeline import Row, Span
from .base import Collector, Context

MAX_PENDING_EVENTS = 20_000

PhaseTotals = list[int]


class DeviceClock(Collector):
    name = "device clock"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._timeline = context.timeline
        self._is_on = False
        self._pool: list[Any] = []
        # (event, totals, phase) for the time from that event on; (None, totals, position) ends a row.
        self._pending: deque[tuple[Any, PhaseTotals, int]] = deque()
        self._charged: tuple[PhaseTotals | None, int] = (None, -1)
        self._read: tuple[Any, PhaseTotals, int] | None = None
        self._seconds: dict[int, list[float]] = {}

    def start(self, recording: Recording) -> None:
        self._device = self.context.host_info.cuda_device()
        if self._device is not None:
            self._stream = torch.cuda.current_stream(self._device)
            self._is_on = True
            self._timeline.watch(self)
            recording.row_watchers.append(self._row_ends)

    def stop(self, succeeded: bool) -> None:
        """Frees the events now: left to the garbage collector, they could be freed in a forked worker."""
        self._is_on = False
        self._timeline.unwatch(self)
        self._pool.clear()
        self._pending.clear()
        self._seconds.clear()
        self._stream = self._read = None

    def entered(self, span: Span) -> None:
        top = self._timeline.top
        phase_totals, phase = top.phase_totals, top.label.phase
        if phase_totals is self._charged[0] and phase == self._charged[1]:
            return
        try:
            if not torch.cuda.is_current_stream_capturing():
                event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
                event.record(self._stream)
                self._pending.append((event, phase_totals, phase))
                self._charged = (phase_totals, phase)
                if len(self._pending) > MAX_PENDING_EVENTS:
                    self._read_finished()
        except Exception as error:
            self._switch_off(error)

    left = entered

    def _row_ends(self, row: Row, phase_totals: PhaseTotals, position: int) -> None:
        if not self._is_on:
            return
        self._pending.append((None, phase_totals, position))
        try:
            if not torch.cuda.is_current_stream_capturing():
                self._stream = torch.cuda.current_stream(self._device)
                self._read_finished()
        except Exception as error:
            self._switch_off(error)

    def _read_finished(self) -> None:
        pending = self._pending
        while pending and (pending[0][0] is None or pending[0][0].query()):
            event, phase_totals, number = entry = pending.popleft()
            if event is None:
                if (seconds := self._seconds.pop(id(phase_totals), None)) and number >= 0:
                    self.context.writer.add("device", (number, seconds))
                continue
            if self._read:
                earlier, earlier_totals, phase = self._read
                seconds = self._seconds.setdefault(id(earlier_totals), [0.0] * len(PHASES))
                seconds[phase] += max(0.0, earlier.elapsed_time(event) / 1000)
                self._pool.append(earlier)
            self._read = entry
        if len(pending) > MAX_PENDING_EVENTS:
            raise RuntimeError(f"the GPU is over {MAX_PENDING_EVENTS:,} events behind")

    def _switch_off(self, error: Exception) -> None:
        self.stop(succeeded=False)
        self.context.faults.failed("the device clock", error, "Host times go on.")
