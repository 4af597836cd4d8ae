"""Memory that keeps growing."""

from collections.abc import Iterator

import numpy as np

from ...store.schema import BETWEEN_STEPS, COUNTERS, TRACED
from ...text import duration
from ..patterns import is_gradual, levels_of
from .base import Context, Finding

LEAST_GROWTH_GB = 0.1
# torch.profiler sets up buffers in its first cycles, and later ones use them again.
CYCLES_THAT_ALLOCATE = 2

HOST_MEMORY_ADVICE = (
    "Look for a list, cache or metric that keeps something of every step; store loss.item(), not the loss. "
    "Pages of memory-mapped data count too, and are harmless."
)
DEVICE_MEMORY_ADVICE = (
    "Look for tensors that are kept from step to step: store loss.item() or a detached copy on the CPU, "
    "and reset metrics that hold their inputs."
)


def memory_growth(context: Context) -> Iterator[Finding]:
    """Finds a leak on the GPU or else in the process, in the newest attempt. It claims no time."""
    streams = context.streams
    if not streams:
        return
    record = streams[0].record
    first_row = record.attempt_starts[-1]
    is_usual = np.zeros(len(record.rows), bool)
    for stream in streams:
        is_usual[stream.positions] = ~stream.is_start_up & ~stream.is_traced
    flags = record.rows["flags"][first_row:]
    steps = np.flatnonzero(flags & BETWEEN_STEPS == 0)
    is_traced = (flags[steps] & TRACED != 0).astype(int)
    first_cycles = first_row + steps[np.diff(is_traced, prepend=0) > 0][:CYCLES_THAT_ALLOCATE]
    starts = np.maximum.accumulate(record.rows["start"][first_row:])
    for name, counter, advice in (
        ("GPU memory", ("memory/cuda", "allocated_gb"), DEVICE_MEMORY_ADVICE),
        ("process memory", ("memory/process", "rss_gb"), HOST_MEMORY_ADVICE),
    ):
        samples = record.samples[record.samples["counter"] == COUNTERS.index(counter)]
        rows = np.searchsorted(starts, samples["time"]) - 1
        samples, rows = samples[rows >= 0], first_row + rows[rows >= 0]
        samples, rows = samples[is_usual[rows]], rows[is_usual[rows]]
        if len(samples) < 4:
            continue
        by_cycles = np.where(np.diff(np.searchsorted(first_cycles, rows)) > 0, np.diff(samples["value"]), 0)
        levels = levels_of(samples["value"] - np.r_[0, by_cycles.clip(0).cumsum()], 4)
        if is_gradual(levels) and levels[-1] - levels[0] >= max(LEAST_GROWTH_GB, 0.1 * levels[0]):
            times = levels_of(samples["time"], 4)
            evidence = (
                f"The {name} keeps growing: from {levels[0]:.2f} GB to {levels[-1]:.2f} GB in "
                f"{duration(times[-1] - times[0])}. That costs no time until it runs out"
            )
            yield Finding("memory_growth", "Memory keeps growing", streams[0], name, 0.0, evidence, advice)
            return
