"""Memory that keeps growing."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from ...store.schema import BETWEEN_STEPS, COUNTERS, TRACED
from ...text import duration
from ..patterns import is_gradual, levels_of
from ..streams import Stream
from .base import Context, Finding

LEAST_GROWTH_GB = 0.1
# torch.profiler sets up buffers in its first cycles, and later ones use them again.
CYCLES_THAT_ALLOCATE = 2
_LEAST_SAMPLES = 4

HOST_MEMORY_ADVICE = (
    "Look for a list, cache or metric that keeps something of every step; store loss.item(), not the loss. "
    "Pages of memory-mapped data count too, and are harmless."
)
WORKER_MEMORY_ADVICE = (
    "A forked worker copies each page of Python objects that it reads. Keep the dataset's lists and dicts in "
    "NumPy arrays, tensors or Arrow tables. Else look for a cache in the dataset: each worker fills its own."
)
DEVICE_MEMORY_ADVICE = (
    "Look for tensors that are kept from step to step: store loss.item() or a detached copy on the CPU, "
    "and reset metrics that hold their inputs."
)


def memory_growth(context: Context) -> Iterator[Finding]:
    """Finds leaks in the newest attempt: on the GPU or else in the process, and in the loader's workers."""
    if not context.streams:
        return
    own = (
        _growth(context, name, _loop_samples(context.streams, counter), advice)
        for name, counter, advice in (
            ("GPU memory", ("memory/cuda", "allocated_gb"), DEVICE_MEMORY_ADVICE),
            ("process memory", ("memory/process", "rss_gb"), HOST_MEMORY_ADVICE),
        )
    )
    of_workers = (
        _growth(context, "worker memory", samples, WORKER_MEMORY_ADVICE)
        for samples in _worker_samples(context.streams)
    )
    for candidates in (own, of_workers):
        yield from islice(filter(None, candidates), 1)


def _growth(context: Context, name: str, samples: np.ndarray, advice: str) -> Finding | None:
    """Gives a finding if the samples grow gradually. It claims no time."""
    if len(samples) < _LEAST_SAMPLES:
        return None
    levels, times = levels_of(samples["value"], 4), levels_of(samples["time"], 4)
    if not is_gradual(levels) or levels[-1] - levels[0] < max(LEAST_GROWTH_GB, 0.1 * levels[0]):
        return None
    what = "memory that the loader's workers do not share" if name == "worker memory" else name
    evidence = (
        f"The {what} keeps growing: from {levels[0]:.2f} GB to {levels[-1]:.2f} GB in "
        f"{duration(times[-1] - times[0])}. That costs no time until it runs out"
    )
    return Finding("memory_growth", "Memory keeps growing", context.streams[0], name, 0.0, evidence, advice)


def _loop_samples(streams: list[Stream], counter: tuple[str, str]) -> np.ndarray:
    """Gives a counter's samples in usual steps, less what the first cycles added."""
    record = streams[0].record
    samples = record.samples[record.samples["counter"] == COUNTERS.index(counter)]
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
