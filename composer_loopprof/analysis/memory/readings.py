"""What a rank's record tells about its memory, with or without a trace."""

from dataclasses import dataclass, replace

from ...store.reader import Record
from ...store.schema import COUNTERS, MemoryReading


@dataclass(frozen=True)
class Readings:
    """Bytes on the job's device. Each is None if it was not measured."""

    device: str = "cpu"
    limit: int | None = None
    # What is left of the limit for torch's allocator, or on a CPU for the process.
    room: int | None = None
    # On a CPU, these are of the whole process. The earlier one is from before the first step.
    peak: int | None = None
    earlier_peak: int | None = None
    peak_stream: str | None = None
    peak_phase: str | None = None
    reserved: int | None = None
    outside: int | None = None
    other_processes: int | None = None
    between_steps: int | None = None
    parameters: int | None = None
    gradients: int | None = None
    optimizer: int | None = None
    batch: int | None = None

    @property
    def peak_in_steps(self) -> int | None:
        """The allocator's peak, unless it is older than the steps, which may then have needed less."""
        return self.peak if self.device != "cpu" and (self.peak or 0) > (self.earlier_peak or 0) else None

    def on_a_card_of(self, size: int | None) -> "Readings":
        """Gives the readings for a card that the job has to itself. With None, they stay as they are."""
        if not size:
            return self
        outside = 0 if self.device == "cpu" else self.outside or 0
        return replace(self, limit=size, room=size - outside, other_processes=None)


def readings_in(reading: MemoryReading) -> Readings:
    return Readings(
        device=reading.device,
        limit=reading.limit_bytes,
        room=reading.limit_bytes if reading.usable_bytes is None else reading.usable_bytes,
        peak=reading.peak_bytes,
        earlier_peak=reading.earlier_peak_bytes,
        peak_stream=reading.peak_stream,
        peak_phase=reading.peak_phase,
        reserved=reading.reserved_bytes,
        outside=reading.outside_bytes,
        other_processes=reading.other_processes_bytes,
        parameters=reading.parameters_bytes,
        gradients=reading.gradients_bytes,
        optimizer=reading.optimizer_bytes,
        batch=reading.batch,
    )


def readings_of(record: Record) -> Readings:
    """An older record has only the card's size, and what was held and reserved between steps."""
    machine = record.header.machine
    if device := machine.get("untimed_device"):
        return Readings(device)
    reading = record.memory(on_gpu=bool(machine.get("gpu")))
    if not machine.get("gpu"):
        return readings_in(reading) if reading else Readings()
    card = round(machine.get("gpu_memory_gb", 0) * 1e9) or None
    readings = (
        readings_in(reading)
        if reading
        else Readings("cuda", card, card, reserved=_most(record, "reserved_gb"))
    )
    return replace(readings, between_steps=_most(record, "allocated_gb"))


def _most(record: Record, key: str) -> int | None:
    """Gives the largest reading of the newest attempt. An earlier one may have had another batch."""
    is_chosen = record.counters["counter"] == COUNTERS.index(("memory/cuda", key))
    values = record.counters["value"][is_chosen & (record.counters["time"] >= record.attempts[-1].start)]
    return round(float(values.max()) * 1e9) if len(values) else None
