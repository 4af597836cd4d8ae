"""System counters: percentages, gigabytes (10^9 bytes) and megabytes (10^6) a second."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
import torch

from ...tracing.cycle import Counters
from ..devices import gpu_activity
from ..recording import Recording
from .allocator import memory_counters
from .base import Collector, CollectorContext


class SystemCounters(Collector):
    name = "system counters"

    def __init__(self, context: CollectorContext) -> None:
        super().__init__(context)
        self._settings = context.settings.system
        self.interval_s = self._settings.interval_s
        self._process = psutil.Process()
        self._previous: dict[str, tuple[float, float]] = {}
        self._readers: dict[str, Callable[[], Counters]] = {}
        self._lock = threading.Lock()

    def start(self, recording: Recording) -> None:
        settings = self._settings
        wanted: list[tuple[str, bool, Callable[[], Counters]]] = [
            ("CPU", settings.cpu, self._cpu),
            ("process memory", True, self._process_memory),  # growth is looked for in every run
            ("memory", settings.memory, self._memory),
            ("disk", settings.disk, self._disk),
            ("network", settings.net, self._network),
        ]
        self._readers = {name: read for name, is_wanted, read in wanted if is_wanted}
        self._previous.clear()
        self._read()  # rates need a first reading
        self.context.tracer.read_counters = lambda: self._asked_for(self._read())

    def use_gpu(self, device: int) -> None:
        self._cuda_device = device
        self._readers |= {"GPU memory": self._gpu_memory, "GPU activity": self._gpu_activity}

    def stop(self, succeeded: bool) -> None:
        self._readers = {}

    def tick(self) -> None:
        context, counters = self.context, self._read()
        # The record gets the GPU's memory from the ends of steps, where it can show a leak.
        context.writer.add_counters({k: v for k, v in counters.items() if k != "memory/cuda"})
        counters = self._asked_for(counters)
        context.tracer.add_counters(counters)
        if context.tracer.cycle:
            for name, values in counters.items():
                context.listeners.announce(
                    "process_counter_event", name, [name.partition("/")[0]], values=values
                )

    def _asked_for(self, counters: Counters) -> Counters:
        """Leaves out what only the record needs."""
        return {k: v for k, v in counters.items() if self._settings.memory or k != "memory/process"}

    def _read(self) -> Counters:
        """Reads every counter. One that fails is tried again the next time."""
        counters: Counters = {}
        with self._lock:
            for name, read in list(self._readers.items()):
                try:
                    counters.update(read())
                except Exception as error:
                    self.context.faults.failed(f"reading the {name} counters", error, "The others go on.")
        return {name: values for name, values in counters.items() if values}

    def _rate(self, key: str, amount: float, elapsed: float, scale: float) -> dict[str, float]:
        """The growth of `amount` over that of `elapsed`, since the last reading. Empty if there is none."""
        amount_before, elapsed_before = self._previous.setdefault(key, (amount, elapsed))
        if elapsed <= elapsed_before:
            return {}
        self._previous[key] = (amount, elapsed)
        return {
            key.partition(":")[2]: max(0.0, scale * (amount - amount_before) / (elapsed - elapsed_before))
        }

    def _cpu(self) -> Counters:
        # Not psutil.cpu_percent(): its state is global, and the job's own monitors rely on it.
        times = psutil.cpu_times()._asdict()
        total = sum(times.values()) - times.get("guest", 0) - times.get("guest_nice", 0)
        busy = total - times["idle"] - times.get("iowait", 0)
        return {
            "cpu": self._rate("node:cpu_percent", busy, total, 100),
            "cpu/process": self._rate("process:cpu_percent", time.process_time(), time.monotonic(), 100),
        }

    def _process_memory(self) -> Counters:
        return {"memory/process": {"rss_gb": self._process.memory_info().rss / 1e9}}

    def _memory(self) -> Counters:
        memory, swap = psutil.virtual_memory(), psutil.swap_memory()
        return {
            "memory/virtual": {"used_gb": memory.used / 1e9, "available_gb": memory.available / 1e9},
            "memory/swap": {"used_gb": swap.used / 1e9, "free_gb": swap.free / 1e9},
        }

    def _megabytes_per_s(self, **totals: int) -> dict[str, float]:
        now, rates = time.monotonic(), {}
        for name, total in totals.items():
            rates.update(self._rate(f":{name}_mb_per_s", total, now, 1e-6))
        return rates

    def _disk(self) -> Counters:
        disk = psutil.disk_io_counters()
        return {"disk": self._megabytes_per_s(read=disk.read_bytes, write=disk.write_bytes)} if disk else {}

    def _network(self) -> Counters:
        network = psutil.net_io_counters()
        if not network:
            return {}
        return {"network": self._megabytes_per_s(sent=network.bytes_sent, recv=network.bytes_recv)}

    def _gpu_memory(self) -> Counters:
        # The allocator's own statistics need no call to CUDA, which could spoil a graph's capture.
        return memory_counters(torch.cuda.memory_stats_as_nested_dict(self._cuda_device))

    def _gpu_activity(self) -> Counters:
        with suppress(Exception):  # NVML has no answer for a MIG slice, in some containers, or for a moment
            return {"gpu": gpu_activity(self._cuda_device)}
        return {}
