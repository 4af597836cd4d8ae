"""The real sampling thread on the real clock. benchmarks/sampling.py measures how exact it is."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader

from composer_loopprof import Profiler, load
from tests.support import processes, sampled_loops

from . import jobs
from .jobs import Rows, compute, hot_lines, line, train, wait


@pytest.mark.parametrize("name", ["1 ms of Python, then matmuls", "samples that each end in torch.tensor"])
def test_python_between_operators_gets_its_share(profiler, name):
    # A plain thread gives it none.
    timed = sampled_loops.run(name, profiler.iterate(sampled_loops.lasting(2)))
    assert sampled_loops.sampled_share(profiler.summary()) > timed / 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells computing from waiting")
def test_computing_is_told_from_waiting(profiler):
    def add_up(step):
        return sum(range(8_000_000 * (step % 4 == 3)))  # it holds the GIL

    report = train(profiler, [torch.ones(4)] * 20, lambda step: (wait(0.02), compute(0.02), add_up(step)))
    rows = [hot_lines(report, function=name)[0] for name in ("wait", "compute", "add_up")]
    assert [row["waiting_s"] / row["seconds"] for row in rows] == pytest.approx([1, 0, 0], abs=0.3)


def test_persistent_workers_are_sampled_in_every_call(often):
    loader = DataLoader(Rows(compute, 0.03), num_workers=2, persistent_workers=True)
    for folder in ("first", "second"):
        top = hot_lines(train(Profiler(folder=folder, trace_streams=[]), loader), process="worker")[0]
        assert (top["line"], top["phase"], top["calls"]) == (line("compute"), "data", "numpy.sort")


def test_workers_are_sampled_under_the_other_start_methods():
    assert (
        processes.run_python("-m", jobs.__name__, "spawn", "persistent", "forkserver", "new").returncode == 0
    )
    for method in ("spawn", "forkserver"):
        assert hot_lines(load(method).to_dict(), process="worker")[0]["line"] == line("compute")
