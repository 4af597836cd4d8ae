"""A GPU's memory beyond torch's allocator: its size, the job's share of it, and who else uses it."""

import os
from contextlib import suppress

import torch

from ...faults import ignoring
from ...store.schema import MemoryReading
from ..devices import nvml_handle

# Asking NVML for a card's processes is slow, so it waits until what torch does not hold has moved this far.
_LEAST_CHANGE_BYTES = 50 * 10**6


class Card:
    """One CUDA device. Only `read_fraction` calls CUDA, so the rest is safe on any thread."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._capacity = self._limit = int(torch.cuda.get_device_properties(index).total_memory)
        # All that is in use and not torch's, and the part of that which is this process's.
        self._not_torchs: int | None = None
        self._outside: int | None = None

    def read_fraction(self) -> None:
        """Reads what `set_per_process_memory_fraction` allows. Call it on the training thread."""
        # Some releases of torch leave the device selected. One that has failed answers nothing.
        with ignoring(RuntimeError), torch.cuda.device(self.index):
            if not torch.cuda.is_current_stream_capturing():
                self._limit = round(self._capacity * torch.cuda.get_per_process_memory_fraction(self.index))

    def read_other_use(self) -> None:
        """Asks NVML what is in use beside torch's allocator."""
        with suppress(Exception):  # NVML has no answer for a MIG slice, or in some containers
            import pynvml

            handle, reserved = nvml_handle(self.index), self._reserved()
            not_torchs = max(0, self._capacity - pynvml.nvmlDeviceGetMemoryInfo(handle).free - reserved)
            is_same = (
                self._not_torchs is not None and abs(not_torchs - self._not_torchs) < _LEAST_CHANGE_BYTES
            )
            if is_same or self._reserved() != reserved:  # the two figures must be of the same moment
                return
            self._not_torchs, self._outside = not_torchs, None
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            # In a container, NVML knows this process by another id.
            (own,) = users if len(users) == 1 else (one for one in users if one.pid == os.getpid())
            self._outside = min(not_torchs, max(0, own.usedGpuMemory - self._reserved()))

    def _reserved(self) -> int:
        return int(torch.cuda.memory_reserved(self.index))

    def reading(self) -> MemoryReading:
        """Gives the allocator's counters, with what was last read of the rest."""
        reading = MemoryReading(
            device=f"cuda:{self.index}",
            limit_kind="fraction" if self._limit < self._capacity else "card",
            limit_bytes=self._limit,
            capacity_bytes=self._capacity,
            outside_bytes=self._outside,
        )
        if (not_torchs := self._not_torchs) is not None:
            reading.usable_bytes = min(self._limit, self._capacity - not_torchs)
            if reading.outside_bytes is not None:
                reading.other_processes_bytes = not_torchs - reading.outside_bytes
        if stats := torch.cuda.memory_stats_as_nested_dict(self.index):  # empty until CUDA has started
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            reading.used_bytes, reading.peak_bytes = allocated["current"], allocated["peak"]
            reading.reserved_bytes, reading.failed_allocations = reserved["peak"], stats["num_ooms"]
        return reading
