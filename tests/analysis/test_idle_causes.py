"""A GPU's idle time goes to its cause, and "launch less" is what remains. Untraced steps take 50 ms."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
from pytest import approx

from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.phases import PHASES
from composer_loopprof.store import frames
from composer_loopprof.store.schema import (
    COMPUTING,
    GRAPH_BREAK,
    HOST_PACED,
    NATIVE,
    OPERATOR,
    QUANTITY,
    STACK_SAMPLE,
    Chunk,
    Event,
    Frame,
    LabelInfo,
    pack,
)
from composer_loopprof.summary import analyse
from tests.support.cuda_trace import CudaTrace

from .support import add, named, on_a_gpu
from .test_gpu_findings import STEPS, findings_with, run_with, small_launches
from .test_gpu_lines import LAYERS, SOFTMAX, finding_with

RECORD = Path("run/loopprof/rank00000-simulated.record")
EMPTIES = (Frame("train.py", 30, "main", ""), Frame("torch/cuda/memory.py", 1, "empty_cache", "torch"))
MASKS = (Frame("train.py", 12, "forward", ""), Frame(NATIVE, 0, OPERATOR, ""))


def launch_bound(trace, rank):
    small_launches(trace, 500)


def findings_after(events=(), **quantities):
    """Adds events to the run, and quantities to each of its steps."""
    entries = [(row, at, value) for row in range(STEPS) for at, value in enumerate(quantities.values())]
    table = pack(np.array(entries, QUANTITY))
    frames.append(RECORD, Chunk(events=list(events), quantity_names=list(quantities), quantities=table))
    return load("run").to_dict()["findings"]


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("mode", ["CUDA_LAUNCH_BLOCKING", "anomaly detection"])
def test_a_debug_mode_gets_the_idle_time(mode, is_traced):
    if is_traced:
        run_with(launch_bound, device=on_a_gpu())
    else:
        write_run("run", 1, STEPS, device=on_a_gpu())
    [found] = findings_after(graph_nodes=9, **{mode: 1, HOST_PACED: 0.045})
    assert named([found]) == [("debug_mode", mode)] and found["seconds"] == approx(STEPS * 0.045, rel=0.1)
    assert found["expected_step_s"] is None and "Lightning" not in found["advice"]


def test_a_debug_mode_leaves_the_loader_its_idle_time():
    run_with(launch_bound, plant=add("data", 0.1))
    wait, mode = findings_after(graph_nodes=9, tracemalloc=1)
    assert (wait["kind"], mode["kind"]) == ("input_bound", "debug_mode")
    assert (wait["seconds"], mode["seconds"]) == approx((STEPS * 0.101, STEPS * 0.044), rel=0.05)


def test_graph_breaks_come_before_the_advice_to_use_cuda_graphs():
    run_with(launch_bound)
    details = {"stream": "train", "place": ("train.py", 8, "forward"), "reason": "Tensor.item"}
    [found] = findings_after([Event(GRAPH_BREAK, 0, details=details)])
    assert (found["kind"], found["seconds"]) == ("graph_breaks", approx(STEPS * 0.045, rel=0.03))


def freeing(trace, rank):
    for call in ["cudaMalloc"] * 40:
        trace.work(300, call, "cuda_runtime")
    small_launches(trace, 10)
    trace.launch(25_000)
    trace.synchronize()
    for call in ["cudaFree"] * 40:
        trace.work(300, call, "cuda_runtime")


def test_an_emptied_cache_has_its_line_and_the_calls_that_follow_from_it():
    found = finding_with(freeing, ("other", EMPTIES, 1))
    assert (found["subject"], found["where"]["line"]) == ("torch.cuda.empty_cache", 30)
    assert "40 cudaFree and 40 cudaMalloc calls a step" in found["evidence"]
    assert found["expected_step_s"] == approx(0.026, rel=0.05)


def test_an_emptied_cache_is_found_without_a_trace():
    write_run("run", 1, STEPS, add("other", 0.01), device=on_a_gpu())
    label = len(analyse("run", None, None).streams[0].record.labels)
    samples = np.array([(row, label, label, 0, COMPUTING, 0.01) for row in range(STEPS)], STACK_SAMPLE)
    other = LabelInfo("phase", "other", "", PHASES.index("other"))
    stacks = [msgspec.msgpack.encode(EMPTIES)]
    frames.append(RECORD, Chunk(labels=[other], packed_stacks=stacks, stack_samples=pack(samples)))
    [found] = findings_after(**{HOST_PACED: 0.055})
    assert (found["subject"], found["where"]["line"]) == ("torch.cuda.empty_cache", 30)


def test_frees_inside_an_operator_are_not_the_users():
    def step(trace, rank):
        with trace.span("aten::convolution"):
            freeing(trace, rank)

    assert "torch.cuda.empty_cache" not in [found["subject"] for found in findings_with(step)]


def masking(count):
    def step(trace, rank):
        with trace.span("forward", "phase"):
            for _ in range(count):
                with trace.span("aten::index"):
                    trace.launch(10, operator="aten::nonzero", host=170)
                    trace.item()
            small_launches(trace, 500 - 2 * count)

    return step


def test_many_short_syncs_have_their_line_and_save_their_operators():
    found = finding_with(masking(100), ("forward", LAYERS, 8), ("forward", MASKS, 5), ("forward", SOFTMAX, 2))
    assert (found["kind"], found["subject"], found["where"]["line"]) == ("host_sync", "aten::index", 12)
    assert "100 times a step" in found["evidence"] and found["expected_step_s"] == approx(0.031, rel=0.05)


@pytest.mark.parametrize("count", [5, 25], ids=["few", "cheap"])
def test_syncs_that_explain_little_leave_the_idle_time_to_the_launches(count):
    assert named(findings_with(masking(count))) == [("gpu_idle", "gpu")]


def test_launching_less_is_not_what_the_job_does_already():
    def step(trace, rank):
        with trace.span("Torch-Compiled Region: 0/0"):
            small_launches(trace, 499)
        trace.launch(10, operator="aten::_fused_adamw_")

    [found] = findings_with(step)
    assert 'give torch.compile mode="reduce-overhead"' in found["advice"] and "fused" not in found["advice"]


def test_a_long_call_in_every_step_is_not_start_up():
    def step(trace, rank):
        trace.work(30_000, "cudaHostAlloc", "cuda_runtime")
        trace.launch(20_000)
        trace.synchronize()

    [found] = findings_with(step)
    assert "in every step" in found["advice"] and "start-up" not in found["advice"]


@pytest.mark.parametrize("has_gpu", [True, False])
def test_a_wait_for_the_loader_is_named_in_a_trace_without_steps(has_gpu):
    trace = CudaTrace()
    for _ in range(10):
        trace.work(30_000)
        if has_gpu:
            trace.launch(10_000)
            trace.synchronize()
        else:
            trace.work(10_000, "aten::mm")
    [found] = load(trace.write()).to_dict()["findings"]
    assert found["kind"] == "input_bound" and found["seconds"] == approx(0.3, rel=0.11)
    assert "num_workers=0" in found["advice"]
