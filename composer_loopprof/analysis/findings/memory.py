"""Memory that keeps growing."""

from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath

import numpy as np

from ...memory.allocations import Line
from ...store.reader import Record
from ...store.schema import BETWEEN_STEPS, COUNTERS, TRACED, Holder, MemoryReading
from ...text import counted, duration, line_name, size
from ..growth import growth_of, held_bytes, keepers, steps_at
from ..memory.peak import where_of
from ..patterns import is_gradual, levels_of
from ..streams import Stream
from .base import Claim, Context, Finding

# The growth must be gradual as well, since one large allocation is no leak.
LEAST_GROWTH_GB = 0.1
# torch.profiler sets up buffers in its first cycles, and later ones use them again.
CYCLES_THAT_ALLOCATE = 2
_LEAST_SAMPLES = 4
# A run that is too short for those samples must have grown at the ends of this many steps.
_LEAST_RISES = 10

HOST_MEMORY_ADVICE = (
    "Look for a list, cache or metric that keeps something of every step; store loss.item(), not the loss."
)
MAPPED_PAGES = " Pages of memory-mapped data count too, and are harmless."
WORKER_MEMORY_ADVICE = (
    "A forked worker copies each page of Python objects that it reads. Keep the dataset's lists and dicts in "
    "NumPy arrays, tensors or Arrow tables. Else look for a cache in the dataset: each worker fills its own."
)
DEVICE_MEMORY_ADVICE = (
    "Look for tensors that are kept from step to step: store loss.item() or a detached copy on the CPU, "
    "and reset metrics that hold their inputs."
)
GROWTH_ADVICE = {"cuda": DEVICE_MEMORY_ADVICE, "cpu": HOST_MEMORY_ADVICE}
_SUBJECTS = {
    "cuda": ("GPU memory", ("memory/cuda", "allocated_gb")),
    "cpu": ("process memory", ("memory/process", "rss_gb")),
}
_LIMITS = {
    "card": "the card's {}",
    "fraction": "the {} that set_per_process_memory_fraction allows",
    "RAM": "the machine's {}",
    "cgroup": "the {} of its cgroup",
    "address space": "{} of address space (ulimit -v)",
    "left": "the {} that the card had for torch",
}


def memory_growth(context: Context) -> Iterator[Finding]:
    """Finds leaks in the newest attempt: on the GPU or else in the process, and in the loader's workers."""
    if not context.streams:
        return
    is_told = any((found.kind, found.subject) == ("out_of_memory", "growing") for found in context.found)
    own = (_own_growth(context, device) for device in _SUBJECTS if not is_told)
    of_workers = (_workers_growth(context, samples) for samples in _worker_samples(context.streams))
    for candidates in (own, of_workers):
        yield from islice(filter(None, candidates), 1)


def _own_growth(context: Context, device: str) -> Finding | None:
    record, (subject, counter) = context.streams[0].record, _SUBJECTS[device]
    lately = growth_of(record, device)
    if rise := _gradual_rise(record, _loop_samples(context.streams, counter)):
        extent, per_step = rise[0], lately.per_step if lately else rise[1]
    elif lately and lately.rises >= _LEAST_RISES and lately.bytes >= LEAST_GROWTH_GB * 1e9:
        extent, per_step = f"by {size(lately.bytes)} so far", lately.per_step
    else:
        return None
    holders = keepers(record, device)
    remarks = filter(None, (_time_left(context, device, per_step), kept_by(holders)))
    return Finding(
        "memory_growth",
        "Memory keeps growing",
        subject,
        Claim(context.streams[0], 0.0),
        f"The {subject} keeps growing: {extent}",
        GROWTH_ADVICE[device] + MAPPED_PAGES * (device == "cpu" and not holders),
        " ".join(remarks),
        location=where_of(next((one.line for one in holders if one.line), None)),
    )


def _workers_growth(context: Context, samples: np.ndarray) -> Finding | None:
    if not (rise := _gradual_rise(context.streams[0].record, samples)):
        return None
    return Finding(
        "memory_growth",
        "Memory keeps growing",
        "worker memory",
        Claim(context.streams[0], 0.0),
        f"The memory that the loader's workers do not share keeps growing: {rise[0]}",
        WORKER_MEMORY_ADVICE,
        "That costs no time until it runs out.",
    )


def _gradual_rise(record: Record, samples: np.ndarray) -> tuple[str, float] | None:
    """Gives the growth in words, and in bytes a step, if the samples grow gradually."""
    if len(samples) < _LEAST_SAMPLES:
        return None
    levels, times = levels_of(samples["value"], 4), levels_of(samples["time"], 4)
    if not is_gradual(levels) or levels[-1] - levels[0] < max(LEAST_GROWTH_GB, 0.1 * levels[0]):
        return None
    rows = np.searchsorted(np.maximum.accumulate(record.rows["start"]), times[[0, -1]]) - 1
    steps = max(1, int(np.ptp(steps_at(record, rows.clip(0)))))
    extent = f"from {levels[0]:.2f} GB to {levels[-1]:.2f} GB in {duration(times[-1] - times[0])}"
    return extent, float(levels[-1] - levels[0]) * 1e9 / steps


def _time_left(context: Context, device: str, per_step: float) -> str:
    """Says when the peak of a step, which rises with what is kept, reaches the limit."""
    record, memory = context.streams[0].record, context.memory
    reading, rate = record.memory(on_gpu=device == "cuda"), f"That is {size(per_step)} a step"
    room = reading and (reading.usable_bytes or reading.limit_bytes)
    limit = limit_of(reading) if reading else ""
    if device == "cuda" and memory and memory.limit_bytes and (memory.is_limit_given or not reading):
        room, limit = memory.limit_bytes, size(memory.limit_bytes)
    peak = max([(reading and reading.peak_bytes) or 0, *held_bytes(record, device)[1][-1:]])
    if not room or not peak:
        return f"{rate}, and costs no time until it runs out."
    steps = int(float(f"{max(0, room - peak) / per_step:.2g}"))
    return f"{rate}, so it runs out in about {counted(steps, 'more step')}. The limit is {limit}."


def limit_of(reading: MemoryReading) -> str:
    return _LIMITS.get(reading.limit_kind, "{}").format(size(reading.limit_bytes))


def at_line(line: Line) -> str:
    return f"at {line_name(PurePath(line[0]).name, line[1], line[2])}"


def kept_by(holders: list[Holder]) -> str:
    """Says in sentences what stays, and what keeps it."""
    sentences = []
    for one in holders:
        if one.variable:
            sentences.append(
                f"`{one.variable}` keeps it{f', and is added to {at_line(one.line)}' if one.line else ''}."
            )
        elif one.line:
            sentences.append(f"What stays is allocated {at_line(one.line)}.")
    return " ".join(sentences)


def _loop_samples(streams: list[Stream], counter: tuple[str, str]) -> np.ndarray:
    """Gives a counter's samples in usual steps, less what the first cycles added."""
    record = streams[0].record
    samples = record.counters[record.counters["counter"] == COUNTERS.index(counter)]
    if not len(samples):
        return samples
    first_row = record.attempt_starts[-1]
    is_usual = np.zeros(len(record.rows), bool)
    for stream in streams:
        is_usual[stream.positions] = ~stream.is_start_up & ~stream.is_traced
    flags = record.rows["flags"][first_row:]
    is_step = flags & BETWEEN_STEPS == 0
    is_traced, begins_cycle = flags[is_step] & TRACED != 0, np.zeros(len(flags), bool)
    begins_cycle[is_step] = is_traced & ~np.append(False, is_traced)[:-1]
    first_cycles = first_row + np.flatnonzero(begins_cycle)[:CYCLES_THAT_ALLOCATE]
    starts = np.maximum.accumulate(record.rows["start"][first_row:])
    rows = np.searchsorted(starts, samples["time"]) - 1
    samples, rows = samples[rows >= 0], first_row + rows[rows >= 0]
    samples, rows = samples[is_usual[rows]], rows[is_usual[rows]]
    by_cycles = np.where(np.diff(np.searchsorted(first_cycles, rows)) > 0, np.diff(samples["value"]), 0)
    samples["value"][1:] -= by_cycles.clip(0).cumsum()
    return samples


def _worker_samples(streams: list[Stream]) -> Iterator[np.ndarray]:
    """Gives the workers' samples in each stream, and then in their longest life: epochs may restart them."""
    for stream in streams:
        if not len(samples := stream.counter("memory/workers", "private_gb")):
            continue
        rows = np.searchsorted(np.maximum.accumulate(stream.rows["start"]), samples["time"]) - 1
        # Before a pass's first batch, they may still be importing.
        is_kept = (
            stream.is_step & ~stream.is_first & (stream.positions >= stream.record.attempt_starts[-1])
        )[rows]
        samples, passes = samples[is_kept], np.cumsum(stream.is_first)[rows[is_kept]]
        yield samples
        if stream.restarts_workers:
            yield max(np.split(samples, np.flatnonzero(np.diff(passes)) + 1), key=len)
