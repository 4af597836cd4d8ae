"""How much CPU a run asked for and how much it got."""

from dataclasses import dataclass

import numpy as np

from ..store.schema import COUNTERS
from .streams import Stream

_LEAST_READINGS = 3


@dataclass(frozen=True)
class CoreTime:
    """Cores' worth of time, as means over a stream: on a core, and ready to run but without one."""

    running: float
    waiting: float

    @property
    def asked(self) -> float:
        return self.running + self.waiting

    @property
    def refused_share(self) -> float:
        return self.waiting / self.asked if self.asked else 0.0


@dataclass(frozen=True)
class CpuUse:
    """The use of the CPU while one stream ran."""

    loop: CoreTime
    threads: CoreTime  # the process's other threads
    workers: CoreTime
    busy: float  # of the cores that the process may use, whoever ran there
    throttled: float  # by the container's quota, summed over cores
    cores: int
    node_cores: int
    quota: float | None
    torch_threads: int
    # The cores that the workers share, if those are fewer than the workers and than the loop's.
    worker_cores: int | None

    @property
    def own(self) -> float:
        return self.loop.running + self.threads.running + self.workers.running

    @property
    def others(self) -> float:
        return max(0.0, self.busy - self.own)


def cpu_use(stream: Stream) -> CpuUse | None:
    """Reads the scheduling counters. Gives None if the stream has too few, as on any system but Linux."""
    record = stream.record
    limits = [event.details for event in record.events if event.kind == "cpu_limits"]
    times = stream.counter("cpu/loop", "cpu_percent")["time"]
    if not limits or len(times) < _LEAST_READINGS:
        return None
    # A reading covers the time since the one before, and they come less often as the run goes on.
    every = record.counters["time"][record.counters["counter"] == COUNTERS.index(("cpu/loop", "cpu_percent"))]
    pauses = np.diff(every, prepend=2 * every[0] - every[1])
    pauses = pauses.clip(1e-3, max(1e-3, 2 * np.quantile(pauses, 0.9)))  # not the time between calls

    def mean(name: str, key: str) -> float:
        samples = stream.counter(name, key)
        weighted = samples["value"] @ np.interp(samples["time"], every, pauses)
        return float(weighted / np.interp(times, every, pauses).sum() / 100)

    def core_time(name: str) -> CoreTime:
        return CoreTime(mean(name, "cpu_percent"), mean(name, "waiting_percent"))

    worker_cores = limits[-1].get("worker_cores") or 0
    are_confined = 0 < worker_cores < min(stream.loader.get("num_workers", 0), limits[-1]["cores"])
    return CpuUse(
        loop=core_time("cpu/loop"),
        threads=core_time("cpu/threads"),
        workers=core_time("cpu/workers"),
        busy=mean("cpu/cores", "cpu_percent"),
        throttled=mean("cpu/quota", "throttled_percent"),
        cores=limits[-1]["cores"],
        node_cores=limits[-1]["node_cores"] or limits[-1]["cores"],
        quota=limits[-1]["quota"],
        torch_threads=limits[-1]["threads"],
        worker_cores=worker_cores if are_confined else None,
    )
