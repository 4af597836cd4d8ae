"""A job's memory, put together from its traced steps and the readings in its record."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ...memory import savings
from ...memory.allocations import BEFORE, Allocation, Lifetimes
from ...memory.batches import largest_batch
from ...memory.snapshot_steps import step_starts
from ...traces.allocations import StepMemory
from ...traces.digest import Digest
from ..plain_traces import PlainTraces
from ..run import RunData
from ..streams import Stream
from .lines import add_lines
from .of_a_snapshot import memory_of_snapshot, read_snapshot
from .peak import Memory, memory_of_allocations
from .ranks import peaks_of_ranks, peaks_of_traces
from .readings import Readings
from .standing import all_allocations, traced_peak
from .untraced import cautious_batch, memory_of_readings

# Two peaks that differ by less are the same: the allocator's blocks vary a little from step to step.
_SAME = 0.01
# A saving is named from this share of the peak on.
_MUCH = 0.1
# How much of a host's room tensors can fill. malloc keeps much of what they free.
_USABLE_ON_A_CPU = 0.8
# The second step is the first that has the optimizer's state.
_LEAST_STEPS = 2


def memory_of_run(data: RunData, gpu_memory: int | None) -> Memory | None:
    """Gives the peak of all streams. The batch is that of training, or else of the longest stream."""
    readings = _with_the_card(data.memory_readings[data.rank], data.digests.values()).on_a_card_of(gpu_memory)
    main = max(data.streams, key=lambda stream: (stream.trains, stream.wall_s), default=None)
    steps = [
        (name, step)
        for name, digest in data.digests.items()
        for step in digest.memory()
        if (step.device == "cpu") == (readings.device == "cpu")
    ]
    peak_in = partial(traced_peak, readings=readings)
    own = max(
        (step for name, step in reversed(steps) if main and name == main.name), key=peak_in, default=None
    )
    if main and own:
        name, shown = max([(main.name, own), *steps], key=lambda pair: peak_in(pair[1]))
        add_lines(shown.allocations, shown.module_types, main.record)
        memory: Memory | None = _of_step(shown, readings)
    else:
        name, memory = "", _of_own_snapshot(data, readings) or memory_of_readings(readings)
    if not memory:
        return None
    memory.rank_peaks, memory.is_limit_given = peaks_of_ranks(data), bool(gpu_memory)
    if readings.device == "cpu" and not gpu_memory:
        memory.only_mapped_bytes = readings.outside
    if main:
        is_elsewhere = readings.peak_stream not in (None, main.name) and (memory.unseen_bytes or not own)
        name = readings.peak_stream or "" if is_elsewhere else name
        memory.stream, memory.batch = (
            name if name not in ("", main.name) else None,
            _batch_of(main, own, readings),
        )
        # Without a trace, only steps that went through show what a batch needs.
        if own or (main.step_count >= _LEAST_STEPS and not data.error):
            memory.largest_batch = _largest_batch(memory, own, readings, has_run=not data.error)
    return memory


def memory_of_traces(traces: PlainTraces, gpu_memory: int | None) -> Memory | None:
    if not (step := max(traces.digest.memory(), key=traced_peak, default=None)):
        return None
    readings = _with_the_card(Readings(step.device), [traces.digest]).on_a_card_of(gpu_memory)
    memory = _of_step(step, readings)
    memory.rank_peaks, memory.is_limit_given = peaks_of_traces(traces), bool(gpu_memory)
    memory.batch = step.input_rows
    memory.largest_batch = _largest_batch(memory, step, readings, has_run=True)
    return memory


def _with_the_card(readings: Readings, digests: Iterable[Digest]) -> Readings:
    """Takes the limit from a trace, where there is no record or that does not know it."""
    card = next((digest.gpu_detail.memory_bytes for digest in digests if digest.gpu_detail), None)
    if readings.limit or card is None:
        return readings
    return replace(readings, device="cuda", limit=card or None, room=card or None)


def _batch_of(stream: Stream, step: StepMemory | None, readings: Readings) -> int | None:
    """Gives the samples that are in memory together: under accumulation, those of one microbatch."""
    counts = stream.quantity("samples")
    samples = int(np.median(counts[counts > 0])) if counts is not None and counts.any() else None
    sizes = (readings.batch, samples, stream.loader.get("batch_size"))
    known = [size for size in sizes if isinstance(size, int) and size > 0]
    if step and step.input_rows and (not known or step.input_rows * step.backward_passes in known):
        return step.input_rows
    return readings.batch or min(known, default=None)


def _of_step(step: StepMemory, readings: Readings) -> Memory:
    allocations = all_allocations(step, readings)
    reserved = max(readings.reserved or 0, step.reserved_bytes or 0) or None
    memory = memory_of_allocations(allocations, step.device, readings.limit, reserved)
    memory.outside_bytes, memory.other_processes_bytes = readings.outside, readings.other_processes
    memory.savings = _savings(step, allocations, memory.peak_bytes)
    if step.device != "cpu":
        _add_what_the_trace_missed(memory, readings)
    elif readings.peak:
        memory.outside_bytes = max(0, readings.peak - memory.peak_bytes)
    return memory


def _of_own_snapshot(data: RunData, readings: Readings) -> Memory | None:
    """Gives the peak of the start-up steps, or of a failure, with the lines that hold it."""
    if not (path := data.snapshot) or not readings.device.startswith("cuda:"):
        return None
    try:
        snapshot = read_snapshot(path, int(readings.device.removeprefix("cuda:")))
    except (ValueError, OSError) as error:
        data.folder.damage.append(str(error))
        return None
    if not step_starts(snapshot):  # it holds no whole step
        return None
    memory = memory_of_snapshot(snapshot, readings.limit)
    memory.outside_bytes, memory.other_processes_bytes = readings.outside, readings.other_processes
    memory.reserved_bytes = max(memory.reserved_bytes or 0, readings.reserved or 0)
    lasting = sum(one.size for one in snapshot.live)
    kept = max(0, (readings.between_steps or 0) - lasting)
    standing = sum(one.size for one in snapshot.allocations if one.born == BEFORE)
    _add_what_the_trace_missed(memory, replace(readings, between_steps=standing + kept))
    return memory


def _add_what_the_trace_missed(memory: Memory, readings: Readings) -> None:
    traced, standing = memory.peak_bytes, sum(a.size for a in memory.allocations if a.born == BEFORE)
    grown = max(0, (readings.between_steps or 0) - standing)
    grown = grown if grown > _SAME * traced else 0
    peak = readings.peak_in_steps or min(traced + grown, readings.peak or memory.reserved_bytes or traced)
    memory.peak_bytes = peak = max(peak, traced)
    memory.parts["other"] += peak - traced
    memory.grown_bytes = min(grown, peak - traced)
    if (unseen := peak - traced - memory.grown_bytes) > _SAME * traced:
        memory.unseen_bytes = unseen
    if unseen > _MUCH * peak:
        memory.phase = readings.peak_phase


def _largest_batch(memory: Memory, step: StepMemory | None, readings: Readings, has_run: bool) -> int | None:
    """It must fit the fullest rank, and the fullest step, which may not be the traced one."""
    if not memory.batch or (room := readings.room) is None or memory.is_growing:
        return None
    is_hosts = memory.device == "cpu" and not memory.is_limit_given
    fullest = max([memory.peak_bytes, *memory.rank_peaks.values()])
    if is_hosts:
        room -= memory.outside_bytes or 0
    if step:
        allocations = [*all_allocations(step, readings), Allocation(memory.grown_bytes, scales=True)]
        # The peak of another stream says nothing about this one's batch.
        stretch = 1.0 if memory.stream else _stretch(allocations, fullest / (1 + _SAME))
        usable = _USABLE_ON_A_CPU * room if is_hosts else room
        fits = largest_batch(allocations, memory.batch / stretch, usable, is_cached=not is_hosts)
    else:
        fits = cautious_batch(memory, fullest, room)
        if history := list(memory.allocations):  # of the start-up steps
            stretch = 1.0 if memory.stream else _stretch(history, fullest / (1 + _SAME))
            fits = max(fits or 0, largest_batch(history, memory.batch / stretch, room, repeats=False) or 0)
    # An estimate keeps a margin, and the run shows that its own batch needs none.
    needed = memory.reserved_bytes or (fullest if is_hosts else room + 1)
    return max(fits, memory.batch) if fits is not None and has_run and max(needed, fullest) <= room else fits


def _stretch(allocations: list[Allocation], peak: float) -> float:
    """Gives how much larger the activations must be to reach a peak, as they are in a longer batch."""
    lifetimes = Lifetimes(allocations)

    def peak_at(percent: int) -> float:
        return float(lifetimes.in_use(lifetimes.scaled(percent / 100)).max())

    return bisect_left(range(10**6), peak, lo=100, key=peak_at) / 100


def _savings(step: StepMemory, allocations: list[Allocation], peak: int) -> dict[str, int]:
    peaks = {"fused optimizer": savings.with_a_fused_optimizer(allocations)}
    if not step.is_recomputed:
        peaks["checkpointing"] = savings.with_checkpointing(allocations)
    if step.is_full_precision:
        peaks["bf16"] = savings.with_bf16(allocations)
    return {name: peak - then for name, then in peaks.items() if peak - then >= _MUCH * peak}
