"""torch's CUDA allocator, read as steps end. Within a step, its memory rises and falls with activations."""

from typing import Any

import torch

from ...store.schema import ALLOCATOR_RETRIES, BETWEEN_STEPS
from ...tracing.cycle import Counters
from .. import clock
from ..recording import Recording
from ..timeline import Row
from .base import Collector

# Shorter steps share a reading, which keeps its cost down. A retry is then put in the last of them.
_LEAST_INTERVAL_NS = 50_000_000


def memory_counters(stats: dict[str, Any]) -> Counters:
    """Gives the counters in the result of `torch.cuda.memory_stats_as_nested_dict`."""
    kinds = ("allocated", "reserved") if stats else ()  # empty until CUDA has started
    return {"memory/cuda": {f"{kind}_gb": stats[f"{kind}_bytes"]["all"]["current"] / 1e9 for kind in kinds}}


class AllocatorWatch(Collector):
    name = "GPU memory counters"

    def start(self, recording: Recording) -> None:
        self._recording = recording
        self._retries: int | None = None
        self._next_reading = self._next_sample = 0

    def use_gpu(self, device: int) -> None:
        self._device = device
        self._recording.watch_rows(self._row_ends)

    def _row_ends(self, row: Row, position: int) -> None:
        if row.flags & BETWEEN_STEPS or (now := clock.now()) < self._next_reading:
            return
        self._next_reading = now + _LEAST_INTERVAL_NS
        writer = self.context.writer
        with self.context.faults.guard(f"the {self.name}"):
            stats = torch.cuda.memory_stats_as_nested_dict(self._device)
            retries, before = stats.get("num_alloc_retries", 0), self._retries
            self._retries = retries
            if before is not None and retries > before:
                writer.add_quantities(position, {ALLOCATOR_RETRIES: retries - before})
            if now >= self._next_sample:
                self._next_sample = now + round(self.context.settings.system.interval_s * 1e9)
                writer.add_counters(memory_counters(stats), at=(row.start + now) // 2)  # within its step
