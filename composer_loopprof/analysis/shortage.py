"""The moment at which a job ran out of memory, from its record or from a snapshot."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import convert, structs

from ..memory.allocations import Line
from ..memory.snapshot import Snapshot, bytes_by_line
from ..memory.snapshot_steps import kept_lines
from ..store.reader import Record
from ..store.schema import (
    ALLOCATOR_RETRIES,
    BETWEEN_STEPS,
    COUNTERS,
    HELD_AT_FAILURE,
    MEMORY,
    FailedAllocation,
    Holder,
    MemoryReading,
)
from .growth import Growth, growth_of, held_bytes
from .streams import Stream

# A killed process whose last readings had reached this share of its room is taken to have run out.
NEAR_THE_LIMIT = 0.9
# How old the last reading in a killed job's record may be.
_UNSEEN_S = 2.0
_MOST_LINES = 3
_STATE = ("parameters_bytes", "trainable_bytes", "gradients_bytes", "optimizer_bytes", "batch")
_SNAPSHOT_STATE = ("parameters", "gradients", "optimizer")


@dataclass
class Shortage:
    """All that is known of it. Sizes are bytes, and None where they are not known.

    Attributes:
        end: `error` if an allocation is known to have failed. The others are inferred: `killed`,
            `killed worker`, or `unseen error` for one whose type the record lacks.
        memory: The limit, and what was in use. The model's state is in it too.
        standing: What was in use between two steps, and so does not depend on the batch.
        stranding: The line whose blocks keep most of `unused` from going back to the card.
        progress: The estimated share of the forward pass that had run.
        earlier_batch: The largest batch of a step that had ended.
    """

    on_gpu: bool
    end: str = "error"
    asked: int | None = None
    used: int | None = None
    unused: int | None = None
    memory: MemoryReading | None = None
    standing: int | None = None
    growth: Growth | None = None
    held: list[Holder] = field(default_factory=list)
    stranding: Holder | None = None
    rank: int | None = None
    local_ranks: int = 1
    stream: str | None = None
    step: int | None = None
    phase: str | None = None
    module: str | None = None
    line: Line | None = None
    progress: float | None = None
    batch: int | None = None
    earlier_batch: int | None = None
    trains: bool = True
    has_trained: bool = True
    builds_graph: bool = False
    trainer: str = ""

    @property
    def room(self) -> int | None:
        """The most that the job could have had."""
        return (self.memory.usable_bytes or self.memory.limit_bytes) if self.memory else None

    @property
    def missing(self) -> int:
        """How much less the job would have had to hold. It is 0 where that is not known."""
        if self.used is None or self.room is None:
            return 0
        return max(0, self.used + (self.asked or 0) - self.room)


def shortage_in_record(record: Record, streams: list[Stream], is_gone: bool) -> Shortage | None:
    """Tells whether a lack of memory ended a rank's newest attempt."""
    attempt = record.attempts[-1]
    error: dict[str, Any] = attempt.error.details["error"] if attempt.error else {}
    failure = convert(error["memory"], FailedAllocation) if "memory" in error else None
    if failure and not failure.is_a_killed_worker:
        shortage: Shortage | None = _from_error(record, failure)
    elif failure or is_gone:
        shortage = _from_last_readings(record, "killed" if is_gone else "killed worker")
    elif not error.get("type") and record.newest_events("failed") and not attempt.has_finished:
        shortage = _from_allocator(record)
    else:
        return None
    if shortage:
        _add_place(shortage, record, error)
        _add_holders(shortage, record)
        _add_stream(shortage, streams)
    return shortage


def _from_error(record: Record, failure: FailedAllocation) -> Shortage:
    memory = record.memory(failure.on_gpu)
    used = failure.memory.used_bytes if failure.memory else None
    if memory and failure.memory:  # the error is of the right moment, and the record knows the model
        state = {name: getattr(memory, name) for name in _STATE}
        memory = structs.replace(failure.memory, **state)
    shortage = Shortage(failure.on_gpu, "error", failure.asked_bytes, used, failure.unused_bytes)
    shortage.memory, shortage.progress = memory or failure.memory, failure.progress
    return shortage


def _readings(record: Record, on_gpu: bool) -> list[MemoryReading]:
    readings = (convert(event.details, MemoryReading) for event in record.newest_events(MEMORY))
    return [reading for reading in readings if (reading.device != "cpu") == on_gpu]


def last_sample(record: Record, name: str, key: str) -> int | None:
    """Gives the newest attempt's last reading of a counter of gigabytes, in bytes."""
    samples = record.counters[record.counters["counter"] == COUNTERS.index((name, key))]
    return int(samples["value"][-1] * 1e9) if (samples["time"] >= record.attempts[-1].start).any() else None


def _from_last_readings(record: Record, end: str) -> Shortage | None:
    """The kernel's killer leaves no word, so this goes by how near the limit the process was."""
    # A dead worker's memory is free again by the last reading. A full address space kills nothing.
    readings = [one for one in _readings(record, on_gpu=False)[-3:] if one.limit_kind != "address space"]
    if not readings:
        return None
    memory = min(readings, key=lambda one: one.usable_bytes or 0)
    rows, sizes = held_bytes(record, "cpu")
    used = int(max([last_sample(record, "memory/process", "rss_gb") or memory.used_bytes or 0, *sizes[-1:]]))
    unseen = 0.0
    if growth := growth_of(record, "cpu"):
        seconds = np.ptp(record.rows["start"][rows[-4:]])
        # At the pace of a short burst, any job would soon reach any limit. So the growth at most doubles.
        unseen = min(_UNSEEN_S * (sizes[-1] - sizes[-4]) / max(seconds, 1e-3), growth.bytes)
    needed = used + unseen - (memory.file_bytes or 0) + (memory.other_processes_bytes or 0)
    is_near = needed >= NEAR_THE_LIMIT * memory.limit_bytes
    return Shortage(False, end, used=used, memory=memory) if is_near else None


def _from_allocator(record: Record) -> Shortage | None:
    """Goes by the GPU's allocator having failed, or having emptied its cache, in the last step."""
    has_retried = False
    if ALLOCATOR_RETRIES in record.quantity_names:
        entries = record.tables["quantities"]
        rows = entries["row"][entries["quantity"] == record.quantity_names.index(ALLOCATOR_RETRIES)]
        has_retried = bool((record.rows["flags"][rows[-1] + 1 :] & BETWEEN_STEPS).all())
    if not (has_retried or record.newest_events(HELD_AT_FAILURE)):
        return None
    used, reserved = (last_sample(record, "memory/cuda", key) for key in ("allocated_gb", "reserved_gb"))
    if memory := record.memory(on_gpu=True):
        used, reserved = memory.peak_bytes, memory.reserved_bytes
    unused = reserved - used if reserved and used else None
    return Shortage(True, "unseen error", used=used, unused=unused, memory=memory)


def _add_place(shortage: Shortage, record: Record, error: dict[str, Any]) -> None:
    header = record.header
    shortage.rank, shortage.trainer = header.rank if header.world_size > 1 else None, header.host
    shortage.local_ranks = header.machine.get("local_world_size") or 1
    shortage.stream, shortage.step = error.get("stream"), error.get("step")
    shortage.phase, shortage.module, shortage.batch = map(error.get, ("phase", "module", "batch"))
    if where := error.get("where"):
        shortage.line = where["file"], where["line"], where["function"]
    if not error and len(record.rows) > record.attempt_starts[-1]:
        last = record.rows[-1]
        shortage.stream, shortage.step = list(record.loaders)[last["stream"]], int(last["step"])


def _add_holders(shortage: Shortage, record: Record) -> None:
    device = "cuda" if shortage.on_gpu else "cpu"
    shortage.growth = growth_of(record, device)
    ended = held_bytes(record, device)[1]
    first = next(iter(_readings(record, shortage.on_gpu)), None)
    shortage.standing = int(ended[-1]) if len(ended) else first.start_bytes if first else None
    for event in record.newest_events(HELD_AT_FAILURE)[-1:] if shortage.on_gpu else ():
        shortage.held = convert(event.details["held"], list[Holder])
        shortage.stranding = next(iter(convert(event.details["stranding"], list[Holder])), None)


def _add_stream(shortage: Shortage, streams: list[Stream]) -> None:
    for stream in (stream for stream in streams if stream.name == shortage.stream):
        shortage.batch, shortage.trains = shortage.batch or stream.loader.get("batch_size"), stream.trains
        shortage.has_trained = bool((stream.is_step & (stream.numbers != shortage.step)).any())
        nodes = stream.quantity("graph_nodes")
        shortage.builds_graph = not stream.trains and nodes is not None and bool(nodes.any())
        if shortage.memory and shortage.has_trained and stream.trains:
            shortage.earlier_batch = shortage.memory.batch


def shortage_in_snapshot(snapshot: Snapshot, limit: int | None) -> Shortage | None:
    """Describes the failure that ends a snapshot's history. Its allocations must have their parts."""
    if (failure := snapshot.failure) is None:
        return None
    live, reserved = snapshot.live, snapshot.reserved
    shortage = Shortage(True, "error", failure.asked, reserved - snapshot.unused, snapshot.unused)
    shortage.phase, shortage.line = failure.phase, failure.line
    shortage.held = [Holder(size, line) for line, size in bytes_by_line(live).most_common(_MOST_LINES)]
    shortage.stranding = next((Holder(size, line) for line, size in snapshot.stranded.most_common(1)), None)
    kept, per_step = kept_lines(snapshot)
    if 10 * kept.total() >= (shortage.used or 0) > 0:
        shortage.growth = Growth(kept.total(), per_step, 0, [Holder(n, at) for at, n in kept.most_common(1)])
    parts = {part: sum(one.size for one in live if one.part == part) for part in _SNAPSHOT_STATE}
    shortage.standing = sum(parts.values())
    shortage.has_trained = any(one.part == "optimizer" for one in live)
    # A card with enough free memory means that a fraction was the limit, and the snapshot does not hold it.
    left = reserved + failure.free if failure.free is not None and failure.free < failure.asked else None
    if size := limit or left:
        shortage.memory = MemoryReading(
            device=f"cuda:{snapshot.device}",
            limit_bytes=size,
            limit_kind="given" if limit else "left",
            usable_bytes=min(size, left or size),
            trainable_bytes=parts["parameters"] or None,
            **{f"{part}_bytes": held or None for part, held in parts.items()},  # type: ignore[arg-type]
        )
    return shortage
