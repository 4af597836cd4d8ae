"""The verdict on what limits a GPU."""

import pytest

from benchmarks.simulated import write_run
from composer_loopprof.summary import analyse
from tests.support.cuda_trace import CudaTrace

from .support import add, on_a_gpu

WAITS = {
    "kernels": lambda trace: None,
    "data": lambda trace: trace.work(30_000),
    "host": lambda trace: trace.work(30_000, "aten::sort"),
    "copies": lambda trace: trace.copy(30_000, 10**8),
    "communication": lambda trace: trace.all_reduce(30_000),
}


@pytest.mark.parametrize("side", WAITS)
def test_the_largest_wait_is_the_limit_even_if_kernels_take_longer(side):
    trace = CudaTrace()
    for _ in trace.steps(3):
        WAITS[side](trace)
        trace.launch(40_000)
        trace.synchronize()
    limit = analyse(trace.write(), None, None).limits["trace"]
    assert limit.name == side
    assert limit.sides[side] == pytest.approx(0.04 if side == "kernels" else 0.03, rel=0.01)


def test_without_traces_a_gpu_is_never_called_busy():
    assert analyse(write_run("cpu", steps=50), None, None).limits == {}
    assert analyse(write_run("gpu", steps=50, device=on_a_gpu()), None, None).limits["train"].name is None
    starved = write_run("starved", steps=50, plant=add("data", 0.05), device=on_a_gpu())
    assert analyse(starved, None, None).limits["train"].name == "data"
