"""The job's peak of memory against its limit, on the host and on its GPU. Usual steps pay nothing for it."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from msgspec import structs

from ...phases import PHASES
from ...store.schema import BETWEEN_STEPS, MemoryReading
from ...text import storable
from ..memory.card import Card
from ..memory.host import host_peak, host_reading, resident_bytes
from ..memory.state import state_bytes
from ..memory.torch_calls import before_calls
from ..recording import Recording
from ..timeline import Row, Span
from .base import CollectorContext
from .occasional import OccasionalCollector

# The second step is the first that has the optimizer's state, and so the first with the usual peak.
START_UP_STEPS = 2
_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
_BACKWARD = PHASES.index("backward")
# A reading goes into the record if a peak has risen by the first share, or the room has moved by the second.
_PEAK_CHANGE, _ROOM_CHANGE = 0.01, 0.05


@dataclass
class _Peak:
    """The highest that a device's own counter has been. The job may reset that counter, and we never do."""

    earlier_bytes: int
    bytes: int
    reserved_bytes: int | None = None
    stream: str | None = None
    phase: str | None = None
    written: MemoryReading | None = None


class Memory(OccasionalCollector):
    """Its thread reads the counters. In start-up steps, the loop also reads them as each phase ends."""

    name = "memory counter"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._peaks: dict[str, _Peak] = {}  # by device
        self._start_bytes: dict[str, int | None] = {}
        self._card: Card | None = None
        self._state: dict[str, int] = {}
        self._batch: int | None = None
        self._steps: Counter[int] = Counter()  # by stream
        self._recording: Recording | None = None
        self._hooks = ExitStack()

    def start(self, recording: Recording) -> None:
        self._recording, self._card = recording, None
        self._note_peak("cpu", host_peak())
        self._start_bytes.setdefault("cpu", resident_bytes())
        recording.watch_rows(self._row_ends)
        recording.pass_watchers.append(self._pass_changes)
        self._has_sized_gradients = False
        if self._steps.total() < START_UP_STEPS:
            self.context.timeline.watch(self)

    def use_gpu(self, device: int) -> None:
        self._card, self._state = Card(device), {}
        self._card.read_fraction()
        self._start_bytes.setdefault(f"cuda:{device}", self._card.reading().used_bytes)
        self._look()
        for name in _RESETS:
            before_calls(self._hooks, name, self._look)

    def stop(self, succeeded: bool) -> None:
        self._hooks.close()
        self.context.timeline.unwatch(self)
        try:
            self._size_state()
            self.read(is_last=True)
        finally:
            self._recording = None

    def after_fork(self) -> None:
        self._recording = None

    # On the training thread

    def entered(self, span: Span) -> None:
        if span.parent.label.phase != span.label.phase:
            self._look(span.parent.label.phase)

    def left(self, span: Span) -> None:
        if (phase := span.label.phase) == self.context.timeline.top.label.phase:
            return
        self._look(phase)
        if phase == _BACKWARD and not self._has_sized_gradients:  # by the step's end they may be gone
            self._has_sized_gradients = True
            self._size_state()

    def _row_ends(self, row: Row, position: int) -> None:
        if row.flags & BETWEEN_STEPS:
            return
        steps = self._steps[row.stream] = self._steps[row.stream] + 1
        if steps == START_UP_STEPS:
            self.context.timeline.unwatch(self)
            self._size_state()

    def _pass_changes(self) -> None:
        self._look()

    def _size_state(self) -> None:
        with self.context.faults.guard("sizing the model and the optimizer"):
            if self._card:
                self._card.read_fraction()
            if find := self.context.job_info.workload:
                workload = find()
                device = torch.device("cuda", self._card.index) if self._card else torch.device("cpu")
                sizes = state_bytes((workload.model, workload.optimizer, *workload.others), device)
                self._state = {name: max(size, self._state.get(name, 0)) for name, size in sizes.items()}
                self._batch = workload.microbatch

    # On any thread

    def _look(self, phase: int | None = None) -> None:
        """Reads the peak of the job's device. If it has risen, it did so in the current stream."""
        with self.context.faults.guard(f"the {self.name}"):
            if self._recording and self._card:
                reading = self._card.reading()
                self._note_peak(reading.device, reading.peak_bytes, reading.reserved_bytes, phase)
            elif self._recording:
                self._note_peak("cpu", host_peak(), None, phase)

    def _note_peak(
        self, device: str, size: int | None, reserved: int | None = None, phase: int | None = None
    ) -> _Peak | None:
        if size is None or (recording := self._recording) is None:
            return None
        peak = self._peaks.setdefault(device, _Peak(size, size))
        if size > peak.bytes:
            stream = storable(recording.current.name) or None
            if phase is None and self in self.context.timeline.watchers:
                phase = self.context.timeline.top.label.phase
            if phase is not None or stream != peak.stream:
                peak.phase = None if phase is None else PHASES[phase]
            peak.bytes, peak.stream = size, stream
        if reserved is not None:
            peak.reserved_bytes = max(reserved, peak.reserved_bytes or 0)
        return peak

    def read(self, is_last: bool = False) -> None:
        if (recording := self._recording) is None:
            return
        if (card := self._card) and not is_last:
            card.read_other_use()
        readings = list(filter(None, (host_reading(), card.reading() if card else None)))
        for reading in readings:
            if not (peak := self._note_peak(reading.device, reading.peak_bytes, reading.reserved_bytes)):
                continue
            reading.peak_bytes, reading.reserved_bytes = peak.bytes, peak.reserved_bytes
            reading.earlier_peak_bytes = peak.earlier_bytes
            reading.start_bytes = self._start_bytes.get(reading.device)
            reading.peak_stream, reading.peak_phase = peak.stream, peak.phase
            if reading is readings[-1]:
                batch = self._batch or recording.largest_batch or recording.batch or None
                reading = structs.replace(reading, batch=batch, **self._state)
            if peak.written is None or _differ(reading, peak.written, 0.0 if is_last else _PEAK_CHANGE):
                peak.written = reading
                self.context.writer.add_memory(reading)


def _differ(new: MemoryReading, old: MemoryReading, peak_change: float) -> bool:
    """Tells whether a reading is news. A week's run must not write one every few seconds."""
    exact = ("limit_bytes", "parameters_bytes", "gradients_bytes", "optimizer_bytes", "batch", "peak_phase")
    if any(getattr(new, name) != getattr(old, name) for name in exact):
        return True
    changes = {"peak_bytes": peak_change, "reserved_bytes": peak_change, "usable_bytes": _ROOM_CHANGE}
    return any(
        abs((getattr(new, name) or 0) - (before := getattr(old, name) or 0)) > share * before
        for name, share in changes.items()
    )
