"""The simulated GPU's allocator, behind torch's compiled calls and NVML's."""

import os
import sys
import traceback
from itertools import count
from types import SimpleNamespace

import pynvml
import torch

MEMORY_BYTES = 80 * 10**9
CONTEXT_BYTES = 700 * 10**6
UUID = "0a1b2c3d-0000-4000-8000-000000000001"  # torch leaves out the "GPU-" that NVML has


class SimulatedMemory:
    """A test allocates by hand. Each block is a segment, and `stranded` bytes are reserved and of no use."""

    def __init__(self, monkeypatch):
        self.fraction, self.stranded, self.other_processes = 1.0, 0, 0
        self.allocated = self.peak = self.peak_reserved = self.failures = 0
        self.history, self.allocations_with_stacks = None, 0
        self._blocks, self._addresses = {}, count(2**40, 2**37)
        self.allocate(10**9)
        monkeypatch.setitem(globals(), "__name__", "torch.simulated")  # its errors come from no user's line
        for name, stand_in in {
            "_cuda_getMemoryFraction": lambda device: self.fraction,
            "_cuda_resetPeakMemoryStats": self._reset_peaks,
            "_cuda_getAllocatorBackend": lambda: "native",
            "_cuda_isHistoryEnabled": lambda: self.history is not None,
            "_cuda_record_memory_history": self._record_history,
            "_cuda_record_memory_history_legacy": self._record_history,
            "_cuda_memorySnapshot": self._snapshot,
        }.items():
            monkeypatch.setattr(torch._C, name, stand_in, raising=False)
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {f"GPU-{UUID}": "handle"}.__getitem__)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(free=self._free))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", self._processes)

    @property
    def reserved(self):
        return self.allocated + self.stranded

    @property
    def _free(self):
        return MEMORY_BYTES - CONTEXT_BYTES - self.reserved - self.other_processes

    def allocate(self, size):
        """Returns the block's address, or raises torch's error."""
        frames = []
        if self.history is not None:
            self.allocations_with_stacks += 1
            frames = [
                {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
                for frame, line in traceback.walk_stack(sys._getframe(1))
            ]
        if size > min(self._free, self.fraction * MEMORY_BYTES - self.reserved):
            self.failures += 1
            self._note("oom", size=size, device_free=self._free, frames=frames)
            raise torch.OutOfMemoryError(self._message(size))
        address = next(self._addresses)
        self._blocks[address] = size, frames
        self.allocated += size
        self.peak, self.peak_reserved = max(self.peak, self.allocated), max(self.peak_reserved, self.reserved)
        for action in ("segment_alloc", "alloc"):
            self._note(action, addr=address, size=size, frames=frames)
        return address

    def free(self, address):
        size, _ = self._blocks.pop(address)
        self.allocated -= size
        for action in ("free_requested", "free_completed", "segment_free"):
            self._note(action, addr=address, size=size, frames=[])

    def stats(self):
        return {
            "allocated_bytes": {"all": {"current": self.allocated, "peak": self.peak}},
            "reserved_bytes": {"all": {"current": self.reserved, "peak": self.peak_reserved}},
            "num_ooms": self.failures,
        }

    def _note(self, action, **details):
        if self.history is not None:
            self.history.append({"action": action, "stream": 0, "time_us": len(self.history), **details})

    def _reset_peaks(self, device):
        self.peak, self.peak_reserved = self.allocated, self.reserved

    def _record_history(self, enabled, *settings):
        self.history = (self.history or []) if enabled else None

    def _processes(self, handle):
        uses = {os.getpid(): CONTEXT_BYTES + self.reserved, 1: self.other_processes}
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in uses.items() if size]

    def _snapshot(self, *pool):
        def segment(address, size, frames, state="active_allocated"):
            block = {
                "address": address,
                "size": size,
                "requested_size": size,
                "state": state,
                "frames": frames,
            }
            used = size * (state != "inactive")
            sizes = {"total_size": size, "allocated_size": used, "active_size": used, "requested_size": used}
            kind = {"device": 0, "stream": 0, "segment_type": "large", "segment_pool_id": (0, 0)}
            return {"address": address, **sizes, **kind, "blocks": [block], "frames": []}

        segments = [segment(address, *block) for address, block in self._blocks.items()]
        segments += [segment(2**39, self.stranded, [], "inactive")] * bool(self.stranded)
        return {"segments": segments, "device_traces": [list(self.history or [])]}

    def _message(self, size):
        def gib(size):
            return f"{size / 2**30:.2f} GiB" if size > 2**30 else f"{size / 2**20:.2f} MiB"

        others = f"Process 1 has {gib(self.other_processes)} memory in use. " * bool(self.other_processes)
        allowed = f"{gib(self.fraction * MEMORY_BYTES)} allowed; " * (self.fraction < 1)
        return (
            f"CUDA out of memory. Tried to allocate {gib(size)}. GPU 0 has a total capacity of "
            f"{gib(MEMORY_BYTES)} of which {gib(self._free)} is free. {others}Including non-PyTorch memory, "
            f"this process has {gib(CONTEXT_BYTES + self.reserved)} memory in use. {allowed}Of the allocated "
            f"memory {gib(self.allocated)} is allocated by PyTorch, and {gib(self.stranded)} is reserved by "
            "PyTorch but unallocated."
        )
