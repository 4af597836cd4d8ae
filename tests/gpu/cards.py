"""The two places where the jobs of `make test-gpu` run."""

from contextlib import contextmanager

import pytest
import torch

from benchmarks.gpu.synthetic import CUDA, Card
from composer_loopprof.hosts.base.workload import Workload
from tests.support.simulated_gpu import SimulatedGpu

CARDS = ["simulated", pytest.param("real", marks=pytest.mark.gpu)]


@contextmanager
def card_of(kind):
    precision = torch.get_float32_matmul_precision()
    with pytest.MonkeyPatch.context() as patch:
        try:
            if kind == "real":
                yield Card()
            else:
                gpu = SimulatedGpu(patch, is_in_use=False)
                find_device = Workload.find_device
                # A trainer says that it is on the CPU. A plain loop says nothing, and is left to be found.
                patch.setattr(Workload, "find_device", lambda workload: find_device(workload) and CUDA)
                with gpu.run_torch(flops_per_s=1e9):
                    yield Card(width=64, tokens=128, steps=24, is_real=False)
        finally:
            torch.set_float32_matmul_precision(precision)
