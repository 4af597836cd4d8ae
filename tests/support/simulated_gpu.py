"""A GPU for machines that have none: a queue of kernels, behind the calls that torch.cuda has for it.

Its clock replaces ours. Only what a test plants takes time on it, and real time passes at a hundredth.
"""

import os
import threading
import time
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .simulated_memory import MEMORY_BYTES, UUID, SimulatedMemory
from .simulated_trace import SimulatedTrace

QUEUE_LENGTH = 1_024
LAUNCH_S = 10e-6
ASSERT = "CUDA error: device-side assert triggered"
_REAL_TIME_SHARE = 0.01
_BYTES_PER_S = {"Pageable": 5e9, "Pinned": 25e9}


class SimulatedGpu:
    """One stream. Work starts when the work before it is done; the host waits only if it asks to."""

    def __init__(self, monkeypatch, index=0, is_in_use=True):
        self._patch = monkeypatch.setattr
        self.index, self.current = index, 0
        self.is_in_use = is_in_use  # whether the job has put anything on it
        self.is_capturing = self.has_failed = False
        self.retries, self.megahertz, self.utilization = 0, 1_980, 100
        self.memory = SimulatedMemory(monkeypatch)
        # The share by which each launch is slower once kernels have been traced, as with CUPTI attached.
        self.lasting_slowdown = 0.0
        self.devices_used = set()
        self.events_made = self.events_alive = 0
        self.trace = SimulatedTrace(self, monkeypatch, QUEUE_LENGTH)
        self._began, self._planted, self._free_at = time.perf_counter_ns(), 0, 0
        self._queue = deque(maxlen=QUEUE_LENGTH)  # when each of the latest kernels ends
        self._patch("composer_loopprof.record.clock.now", self.now)
        # Lightning sets this, and torch then takes our `device_count` for a real GPU.
        monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
        for name, stand_in in self._cuda_calls().items():
            self._patch(torch.cuda, name, stand_in)
        self._patch(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=self.utilization))
        self._patch(pynvml, "nvmlDeviceGetClockInfo", lambda _, clock: self.megahertz)

    # What the host does

    def now(self):
        return round((time.perf_counter_ns() - self._began) * _REAL_TIME_SHARE) + self._planted

    def sleep(self, seconds):
        with self.trace.jump():
            self._planted += max(0, round(seconds * 1e9))

    def launch(self, seconds, host_s=LAUNCH_S, kernels=1, name="simulated_kernel"):
        """Queues work of that many seconds, which takes the host `host_s` to launch."""
        for _ in range(kernels):
            self._enqueue("cudaLaunchKernel", "kernel", name, seconds / kernels, host_s / kernels)

    def wait(self, call="cudaStreamSynchronize"):
        began = self.now()
        self.sleep((self._free_at - began) / 1e9)
        self.trace.add_call(call, began, self.now())
        self._raise_if_failed()

    def upload(self, size, memory, waits):
        name = f"Memcpy HtoD ({memory} -> Device)"
        self._enqueue(
            "cudaMemcpyAsync", "gpu_memcpy", name, size / _BYTES_PER_S[memory], LAUNCH_S, bytes=size
        )
        if waits:
            self.wait()

    def _enqueue(self, call, category, name, seconds, host_s, **details):
        self._raise_if_failed()
        host_s *= 1 + self.lasting_slowdown * self.trace.has_attached
        self.sleep(host_s - LAUNCH_S)
        began = self.now()
        room_at = self._queue[0] if len(self._queue) == QUEUE_LENGTH else 0
        self.sleep(max(min(host_s, LAUNCH_S), (room_at - began) / 1e9))
        ended = self.now()
        start = max(ended, self._free_at)
        self._free_at = start + round(seconds * 1e9)
        self._queue.append(self._free_at)
        self.trace.add_call(call, began, ended, (category, name, start, self._free_at, details))

    def _raise_if_failed(self):
        if self.has_failed:
            raise RuntimeError(ASSERT)

    # What torch does

    def run_torch(self, flops_per_s=1e12):
        """Gives a context in which torch's operators launch kernels, and reading a value waits for them.

        Tensors stay on the CPU. Those of integers stand for the host's own, such as counters and seeds.
        """
        self._patch(torch.Tensor, "to", _simulated_to(self))
        self._patch(torch.Tensor, "pin_memory", _pinned)
        self._patch(torch.autograd.Variable, "_execution_engine", _threaded_engine(self, flops_per_s))
        return _Operators(self, flops_per_s)

    def _cuda_calls(self):
        def on_device(answer):
            return lambda device: self.devices_used.add(device) or answer()

        def books():
            return {**self.memory.stats(), "num_alloc_retries": self.retries}

        return {
            "Event": _event_class(self),
            "is_available": lambda: False,  # so that trainers leave their tensors on the CPU
            "is_initialized": lambda: self.is_in_use,
            "device_count": lambda: self.index + 1,
            "current_device": lambda: self.current,
            "device": lambda device: _Current(self, device) if device >= 0 else nullcontext(),
            "current_stream": on_device(lambda: "stream"),
            "is_current_stream_capturing": lambda: self.is_capturing,
            "get_device_name": on_device(lambda: "simulated"),
            "get_device_properties": on_device(
                lambda: SimpleNamespace(name="simulated", total_memory=MEMORY_BYTES, uuid=UUID)
            ),
            "memory_reserved": lambda device: (
                self.memory.reserved * (self.is_in_use and device == self.index)
            ),
            "memory_stats_as_nested_dict": on_device(books),
            "synchronize": lambda device=None: self.wait("cudaDeviceSynchronize"),
        }


class _Current:
    def __init__(self, gpu, device):
        self.gpu, self.device = gpu, device

    def __enter__(self):
        self.before, self.gpu.current = self.gpu.current, self.device

    def __exit__(self, *error):
        self.gpu.current = self.before


def _event_class(gpu):
    class Event:
        """It refuses what would fail, or harm the job, on a real GPU."""

        def __init__(self, enable_timing):
            self.pid = os.getpid()
            gpu.events_made += 1
            gpu.events_alive += 1

        def record(self, stream):
            assert not gpu.is_capturing
            gpu._raise_if_failed()
            self.time = max(gpu.now(), gpu._free_at)

        def query(self):
            assert not gpu.is_capturing
            gpu._raise_if_failed()
            gpu.devices_used.add(gpu.current)
            return self.time <= gpu.now()

        def elapsed_time(self, later):
            assert max(self.time, later.time) <= gpu.now()
            return (later.time - self.time) / 1e6

        def synchronize(self):
            pytest.fail("the profiler waited for the GPU")

        def __del__(self):
            gpu.events_alive -= 1
            if self.pid != os.getpid():
                os.abort()

    return Event


class _Operators(TorchDispatchMode):
    _SMALL = frozenset({"add", "add_", "mul", "mul_", "relu", "threshold_backward", "mean", "embedding"})

    def __init__(self, gpu, flops_per_s):
        super().__init__()
        self.gpu, self.flops_per_s, self.pid = gpu, flops_per_s, os.getpid()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, gpu = operator.overloadpacket.__name__, self.gpu
        if os.getpid() != self.pid:  # a loader's worker
            pass
        elif name in ("mm", "addmm"):
            left, right = args[-2:]
            gpu.launch(max(2e-6, 2 * left.numel() * right.shape[1] / self.flops_per_s), name="simulated_gemm")
        elif name in self._SMALL:
            gpu.launch(2e-6)
        elif name == "_local_scalar_dense" and (args[0].is_floating_point() or args[0].dtype == torch.bool):
            gpu.wait()
        if name == "embedding" and args[1].max() >= len(args[0]):  # a GPU tells only the next call
            gpu.has_failed, args = True, (args[0], args[1] % len(args[0]), *args[2:])
        return operator(*args, **(kwargs or {}))


def _threaded_engine(gpu, flops_per_s):
    """On CUDA, autograd runs the graph and its hooks on a thread of its own, while the caller waits."""
    engine = torch.autograd.Variable._execution_engine

    def run_backward(*args, **kwargs):
        results, errors = [], []

        def run():
            try:
                with _Operators(gpu, flops_per_s):
                    results.append(engine.run_backward(*args, **kwargs))
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=run, name="autograd")
        thread.start()
        thread.join()
        if errors:
            raise errors[0]
        return results[0]

    return SimpleNamespace(run_backward=run_backward, queue_callback=engine.queue_callback)


def _simulated_to(gpu):
    to = torch.Tensor.to

    def replacement(tensor, *args, **kwargs):
        if not (args and isinstance(args[0], torch.device) and args[0].type == "cuda"):
            return to(tensor, *args, **kwargs)
        gpu.is_in_use = True
        memory = "Pinned" if getattr(tensor, "is_simulated_pinned", False) else "Pageable"
        gpu.upload(tensor.nbytes, memory, waits=not kwargs.get("non_blocking"))
        return tensor

    return replacement


def _pinned(tensor):
    tensor.is_simulated_pinned = True
    return tensor
