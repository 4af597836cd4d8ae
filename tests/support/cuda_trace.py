"""Traces as torch.profiler writes them on a GPU, from a model of a host and one in-order stream."""

import gzip
import json
from contextlib import contextmanager
from pathlib import Path

from composer_loopprof.traces import trace_file
from composer_loopprof.traces.digest import digest
from composer_loopprof.traces.tree import Tree

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
LAUNCH_US = 10


class CudaTrace:
    """Each method is something that the host does. Times are in microseconds."""

    def __init__(self, rank=None, world_size=2, compute_capability=8, card="NVIDIA A100-SXM4-80GB"):
        self.now = self.free_at = 1e9
        self.events = []
        device = {"id": 0, "name": card, "computeMajor": compute_capability, "totalGlobalMem": 80 * 10**9}
        self.header = {"deviceProperties": [device]}
        if rank is not None:
            self.header["distributedInfo"] = {"rank": rank, "world_size": world_size}

    def add(self, cat, name, start, length, pid=1, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": 1, "ts": start, "dur": length}
        self.events.append({**event, "args": args})

    @contextmanager
    def span(self, name, cat="cpu_op"):
        start = self.now
        self.now += 1
        yield
        self.now += 1
        self.add(cat, name, start, self.now - start)

    def frame(self, name):
        return self.span(name, "python_function")

    def steps(self, count, first=0):
        for number in range(first, first + count):
            with self.span(f"ProfilerStep#{number}", "user_annotation"):
                yield number

    def work(self, length, name=LOADER, cat="cpu_op"):
        """Time in which the host launches nothing."""
        with self.span(name, cat):
            self.now += length

    def _enqueue(self, call, cat, name, length, waits=False, **args):
        number, start = len(self.events) + 1, max(self.free_at, self.now + LAUNCH_US)
        self.free_at = start + length
        end = self.free_at if waits else self.now + LAUNCH_US
        self.add("cuda_runtime", call, self.now, end - self.now, correlation=number)
        self.add(cat, name, start, length, pid=0, correlation=number, **args)
        self.now = end

    def launch(self, length, kernel="gemm", operator="aten::mm", host=0):
        with self.span(operator):
            self.now += host
            self._enqueue("cudaLaunchKernel", "kernel", kernel, length)

    def operator(self, name, length, *shapes, dtype="c10::BFloat16", kernel="kernel", host=0, **arguments):
        """Launches a kernel from an operator whose inputs are recorded."""
        self.launch(length, kernel, name, host)
        self.events[-1]["args"] = {"Input Dims": shapes, "Input type": [dtype] * len(shapes), **arguments}

    def all_reduce(self, length):
        with self.span("nccl:all_reduce", "user_annotation"):
            self._enqueue("cudaLaunchKernel", "kernel", "ncclDevKernel_Generic(ncclDevComm*)", length)

    def copy(self, length, size, memory="Pageable", waits=True):
        with self.span("aten::to"):
            name = f"Memcpy HtoD ({memory} -> Device)"
            self._enqueue("cudaMemcpyAsync", "gpu_memcpy", name, length, waits, bytes=size)
            if waits:
                self.synchronize("cudaStreamSynchronize")

    def rocm_copy(self, length, call, waits=True):
        with self.span("aten::to"):
            self._enqueue(call, "gpu_memcpy", "Memcpy HtoD (Host -> Device)", length, waits)

    def item(self):
        with self.span("aten::item"):
            self._enqueue("cudaMemcpyAsync", "gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 2, True, bytes=4)
            self.synchronize("cudaStreamSynchronize")

    def synchronize(self, call="cudaDeviceSynchronize"):
        start, self.now = self.now, max(self.now + 1, self.free_at)
        self.add("cuda_runtime", call, start, self.now - start, correlation=len(self.events) + 1)

    def reserve(self, gigabytes):
        size = gigabytes * 10**9
        for change, in_use in ((size, size), (-size, 0)):
            totals = {"Total Reserved": size, "Total Allocated": in_use}
            args = {"Device Type": 1, "Bytes": change, "Addr": 0, **totals}
            self.events.append(
                {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": self.now, "args": args}
            )

    def content(self):
        return json.dumps({**self.header, "traceEvents": self.events}).encode()

    def tree(self):
        trace = trace_file.parse(self.content())
        return Tree(trace.header, trace.events)

    def digest(self):
        return digest(self.tree())

    def write(self, path="job.pt.trace.json"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(gzip.compress(self.content()) if str(path).endswith(".gz") else self.content())
        return path
