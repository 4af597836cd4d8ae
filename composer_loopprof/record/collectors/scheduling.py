"""Whether the loop and its workers get the CPU that they ask for. All counters are percent of one core."""

import os
import threading
import time
from collections import defaultdict
from typing import Any

import torch

from ..cgroups import cpu_quota
from ..processes import core_times, loader_workers, thread_times, worker_cores
from ..recording import Recording
from .occasional import OccasionalCollector


class Scheduling(OccasionalCollector):
    name = "scheduling counters"

    _limits: dict[str, Any] | None = None
    _worker_cores: int | None = None

    def start(self, recording: Recording) -> None:
        self._loop_thread = threading.get_native_id()
        self._threads = torch.get_num_threads()  # each thread has its own setting
        self._before: tuple[float, dict[tuple[str, str, int], float]] | None = None

    def read(self) -> None:
        totals, now = self._job_totals(), time.monotonic()
        if not totals:
            return
        cores, quota = os.sched_getaffinity(self._loop_thread), cpu_quota()  # a container can be resized
        self._worker_cores = worker_cores() or self._worker_cores  # there are none between epochs
        self._note_limits(len(cores), quota.cores if quota else None)
        for number, busy_s in core_times():
            if number in cores:
                totals["cpu/cores", "cpu_percent", number] = busy_s
        if quota and (throttled := quota.throttled_s()) is not None:
            totals["cpu/quota", "throttled_percent", 0] = throttled
        if self._before:
            then, before = self._before
            counters: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
            for (name, key, number), total in totals.items():
                # A thread that is new since the last reading has spent all its time since then.
                # A core's or a quota's total goes further back, so its first reading counts as nothing.
                earlier = before.get((name, key, number), total if name in ("cpu/cores", "cpu/quota") else 0)
                counters[name][key] += 100 * max(0.0, total - earlier) / (now - then)
            self.context.writer.add_counters(counters)
        self._before = now, totals

    def _job_totals(self) -> dict[tuple[str, str, int], float]:
        """Gives the seconds so far, by counter and thread."""
        totals = {}
        for pid in (own := os.getpid(), *loader_workers()):
            for thread, running_s, waiting_s in thread_times(pid):
                name = "cpu/threads" if pid == own else "cpu/workers"
                name = "cpu/loop" if thread == self._loop_thread else name
                totals[name, "cpu_percent", thread] = running_s
                totals[name, "waiting_percent", thread] = waiting_s
        return totals if ("cpu/loop", "cpu_percent", self._loop_thread) in totals else {}

    def _note_limits(self, cores: int, quota: float | None) -> None:
        limits = {
            "cores": cores,
            "node_cores": os.cpu_count(),
            "quota": quota,
            "threads": self._threads,
            "worker_cores": self._worker_cores,
        }
        if limits != self._limits:
            self._limits = limits
            self.context.writer.add_event("cpu_limits", **limits)
