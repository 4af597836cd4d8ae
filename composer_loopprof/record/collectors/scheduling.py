"""Whether the loop and its workers get the CPU that they ask for. All counters are percent of one core."""

import os
import threading
import time
from collections import defaultdict
from typing import Any

import psutil
import torch

from ..environment import cpu_quota, throttled_s
from ..processes import loader_workers, thread_times
from ..recording import Recording
from .occasional import OccasionalCollector

# A container can be resized while it runs, but that is rare.
_QUOTA_EVERY_S = 30.0


class Scheduling(OccasionalCollector):
    name = "scheduling counters"

    _limits: dict[str, Any] | None = None
    _quota: float | None = None
    _quota_due = 0.0

    def start(self, recording: Recording) -> None:
        self._loop_thread = threading.get_native_id()
        self._threads = torch.get_num_threads()  # each thread has its own setting
        self._before: tuple[float, dict[tuple[str, str, int], float]] | None = None

    def read(self) -> None:
        totals, now = self._job_totals(), time.monotonic()
        if not totals:
            return
        if now >= self._quota_due:
            self._quota, self._quota_due = cpu_quota(), now + _QUOTA_EVERY_S
        cores = os.sched_getaffinity(self._loop_thread)
        self._note_limits(len(cores))
        for number, times in enumerate(psutil.cpu_times(percpu=True)):
            if number in cores:
                totals["cpu/cores", "cpu_percent", number] = times.user + times.nice + times.system
        if self._quota and (throttled := throttled_s()) is not None:
            totals["cpu/quota", "throttled_percent", 0] = throttled
        if self._before:
            then, before = self._before
            counters: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
            for (name, key, number), total in totals.items():
                # A new thread's books began at zero. Those of a core that is new to us did not.
                earlier = before.get((name, key, number), total if name in ("cpu/cores", "cpu/quota") else 0)
                counters[name][key] += 100 * max(0.0, total - earlier) / (now - then)
            self.context.writer.add_counters(counters)
        self._before = now, totals

    def _job_totals(self) -> dict[tuple[str, str, int], float]:
        """Gives the seconds so far, by counter and thread."""
        totals = {}
        for pid in (own := os.getpid(), *loader_workers()):
            for thread, running_s, waiting_s in thread_times(pid):
                name = (
                    "cpu/loop"
                    if thread == self._loop_thread
                    else "cpu/threads"
                    if pid == own
                    else "cpu/workers"
                )
                totals[name, "cpu_percent", thread] = running_s
                totals[name, "waiting_percent", thread] = waiting_s
        return totals if ("cpu/loop", "cpu_percent", self._loop_thread) in totals else {}

    def _note_limits(self, cores: int) -> None:
        limits = {
            "cores": cores,
            "node_cores": os.cpu_count(),
            "quota": self._quota,
            "threads": self._threads,
        }
        if limits != self._limits:
            self._limits = limits
            self.context.writer.add_event("cpu_limits", **limits)
