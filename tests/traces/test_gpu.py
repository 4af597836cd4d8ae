"""The GPU's totals, and the cause of each idle microsecond."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from composer_loopprof.traces.digest import Digest
from tests.support.cuda_trace import CudaTrace


def idle_ms(trace):
    causes = trace.digest().gpu["idle_causes"]
    return {cause: round(1000 * seconds) for cause, seconds in causes.items() if seconds >= 0.0005}


def test_a_wait_for_data_counts_only_once_the_queue_is_empty():
    trace = CudaTrace()
    for _ in trace.steps(3):
        trace.work(30_000)
        trace.launch(20_000)
    assert idle_ms(trace) == {"data": 30 + 10 + 10}


def test_small_launches_are_told_from_a_host_that_is_busy():
    trace = CudaTrace()
    for _ in trace.steps(2):
        with trace.frame("train.py(7): augment"):
            trace.now += 20_000
        for _ in range(100):
            trace.launch(12, host=100)
    assert idle_ms(trace) == {"host_code": 40, "launch": 20}
    assert trace.digest().gpu_detail.sources["host_code"][0].frame == "train.py(7): augment"


def test_a_sync_is_priced_by_the_idle_time_that_the_hosts_lead_would_have_covered():
    trace = CudaTrace()
    for _ in trace.steps(1):
        trace.launch(5_000)
        with trace.frame("train.py(9): log"), trace.frame("torch/_tensor.py(1): __format__"):
            trace.item()
        for _ in range(80):
            trace.launch(12, host=100)
    assert idle_ms(trace) == {"host_sync": 5, "launch": 3}
    [source] = trace.digest().gpu_detail.sources["host_sync"]
    assert (source.name, source.frame, source.count) == ("aten::item", "train.py(9): log", 1)


def test_a_long_sync_on_a_busy_gpu_costs_nothing():
    trace = CudaTrace()
    for _ in trace.steps(3):
        trace.launch(200_000)
        trace.item()
    assert idle_ms(trace) == {}


def test_a_launch_that_loads_its_kernel_is_no_small_launch():
    trace = CudaTrace()
    for _ in trace.steps(1):
        trace.add("cuda_runtime", "cudaLaunchKernel", trace.now, 300_000, correlation=99)
        trace.add("kernel", "gemm", trace.now + 300_000, 1000, pid=0, correlation=99)
        trace.now += 301_000
    assert idle_ms(trace) == {"other": 300}


ACTIONS = {
    "launch": CudaTrace.launch,
    "data": CudaTrace.work,
    "code": lambda trace, length: trace.work(length, "aten::sort"),
    "copy": lambda trace, length: trace.copy(length, 1),
    "item": lambda trace, _: trace.item(),
    "collective": CudaTrace.all_reduce,
}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(sorted(ACTIONS)), st.integers(1, 5000)), max_size=12))
def test_the_causes_add_up_to_the_time_in_which_nothing_ran(actions):
    trace = CudaTrace()
    start = trace.now
    for _ in trace.steps(2):
        trace.launch(100)
        for name, length in actions:
            ACTIONS[name](trace, length)
        trace.synchronize()
    gpu = Digest.merge([trace.digest()] * 2).gpu
    working = sum(event["dur"] for event in trace.events if event["pid"] == 0)
    assert gpu["idle_s"] == approx(2 * (trace.now - start - working) / 1e6)
    assert sum(gpu["idle_causes"].values()) == approx(gpu["idle_s"])
    assert min(gpu["idle_causes"].values()) >= 0


def test_a_kernel_launched_before_the_trace_is_in_no_phase():
    trace = CudaTrace()
    trace.add("kernel", "late", trace.now, 4000, pid=0, correlation=1)
    trace.free_at += 4000
    for _ in trace.steps(1):
        with trace.span("forward", "phase"):
            trace.launch(1000)
    found = trace.digest()
    assert (found.gpu["kernel_s"], found.gpu["carried_over_s"]) == approx((0.005, 0.004))
    assert {row.name: row.place for row in found.kernels} == {"late": ("",), "gemm": ("forward",)}
    assert found.gpu_detail.own_work_s == approx(0.001)


@pytest.mark.parametrize(
    ("name", "exposed_s"),
    [
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*, unsigned long, ncclWork*)", 0.03),
        ("void rccl_main_kernel<1, false>(ncclDevComm*)", 0.03),
        ("void vllm::cross_device_reduce_1stage<__half, 2>(vllm::RankData*, int)", 0.03),
        ("void at::native::reduce_kernel<512, AllReduceOp>(int)", 0),
    ],
)
def test_collectives_are_known_under_all_their_names(name, exposed_s):
    trace = CudaTrace()
    for _ in trace.steps(1):
        trace.launch(60_000)
        trace.launch(30_000, name)
    trace.add("cuda_sync", "Stream Sync", 1e9, 100_000, pid=0)
    gpu = trace.digest().gpu
    assert (gpu["busy_s"], gpu["exposed_communication_s"]) == approx((0.09, exposed_s))


def test_the_categories_of_2021_give_the_same_digest():
    old_names = {"user_annotation": "Operator", "cpu_op": "Operator", "cuda_runtime": "Runtime"}
    trace = CudaTrace()
    for _ in trace.steps(3):
        trace.work(5000)
        trace.launch(2000)
    today = trace.digest()
    for event in trace.events:
        if event["cat"] == "kernel":
            event["tid"] = "stream 7"
        event["cat"] = old_names.get(event["cat"], "Kernel")
    assert trace.digest() == today and today.gpu["kernels"] == 3


def test_kernels_without_a_time_are_counted_as_lost():
    trace = CudaTrace()
    for _ in trace.steps(4):
        trace.launch(1000)
    for kernel in [event for event in trace.events if event["cat"] == "kernel"][1:]:
        kernel.update(ts=0, dur=0)
    found = trace.digest()
    assert (found.gpu["kernels"], found.lost_kernels) == (1, 3)
