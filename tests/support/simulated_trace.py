"""Puts a simulated GPU's work into the real torch.profiler's trace, and the trace on that GPU's clock."""

import json
import threading
import time
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity

# Around each jump of the clock, so that no span of torch's is stamped on its wrong side.
_MARGIN_NS = 20_000


class SimulatedTrace:
    def __init__(self, gpu, monkeypatch, queue_length):
        self._gpu = gpu
        self._is_on = self.has_attached = False
        self._recent_work = deque(maxlen=queue_length)
        profile = torch.profiler.profile
        start, stop, export = profile.start_trace, profile.stop_trace, profile.export_chrome_trace

        def start_trace(session):
            self._calls, self._moments = [], []
            # As in a real trace, work that is still queued shows without its launch.
            self._carried_over = [work for work in self._recent_work if work[3] > self._gpu.now()]
            self._note_the_time()
            start(session)
            self.has_attached = True  # kineto may attach CUPTI for a session without kernels too
            self._has_kernels, self._is_on = ProfilerActivity.CUDA in session.activities, True
            if self._has_kernels:  # so that torch waits for the GPU as it stops
                session.profiler.use_device = "cuda"

        def stop_trace(session):
            stop(session)
            self._is_on = False
            self._note_the_time()

        def export_chrome_trace(session, path):
            export(session, path)
            Path(path).write_text(json.dumps(self._rewritten(json.loads(Path(path).read_text()))))

        for replacement in (start_trace, stop_trace, export_chrome_trace):
            monkeypatch.setattr(profile, replacement.__name__, replacement)

    def _note_the_time(self):
        self._moments.append((time.time_ns(), self._gpu.now()))

    @contextmanager
    def jump(self):
        """Brackets a moment in which the GPU's clock moves on and the real one does not."""
        if is_on := self._is_on:
            _spin()
            self._note_the_time()
        yield
        if is_on:
            self._note_the_time()
            _spin()

    def add_call(self, name, start, end, work=None):
        """Notes a call of CUDA's runtime, and the work that it queued."""
        if work:
            self._recent_work.append(work)
        if self._is_on and self._has_kernels:
            self._calls.append((name, threading.get_native_id(), start, end, work))

    def _rewritten(self, trace):
        base, first = trace.get("baseTimeNanoseconds", 0), self._moments[0]
        real, simulated = (
            np.array([moment[at] - first[at] for moment in self._moments]) / 1e3 for at in (0, 1)
        )
        origin = (first[0] - base) / 1e3
        for event in trace["traceEvents"]:
            if "ts" in event:
                ends = np.array([0, event.get("dur", 0)]) + (event["ts"] - origin)
                start, end = np.interp(ends, real, simulated)
                event["ts"] = round(origin + start, 3)
                if "dur" in event:
                    event["dur"] = round(origin + end - event["ts"], 3)
        pid = next(event["pid"] for event in trace["traceEvents"] if event.get("cat") == "cpu_op")

        def add(category, name, pid, tid, start, end, **details):
            times = {"ts": round(origin + (start - first[1]) / 1e3, 3), "dur": (end - start) / 1e3}
            event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "args": details}
            trace["traceEvents"].append(event | times)

        earlier = [(None, 0, 0, 0, work) for work in self._carried_over if self._has_kernels]
        for number, (name, thread, start, end, work) in enumerate([*earlier, *self._calls], start=1):
            if name:
                add("cuda_runtime", name, pid, thread, start, end, correlation=number)
            if work:
                category, name, start, end, details = work
                add(category, name, self._gpu.index, 7, start, end, correlation=number, **details)
        return trace


def _spin():
    until = time.perf_counter_ns() + _MARGIN_NS
    while time.perf_counter_ns() < until:
        pass
