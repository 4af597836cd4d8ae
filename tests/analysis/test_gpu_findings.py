"""Findings from the traces of a run's GPU, which are set against its untraced steps of 50 ms."""

import csv
import io
from pathlib import Path

import msgspec
import pytest
from pytest import approx

from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.store import frames
from composer_loopprof.store.schema import CycleNote
from tests.support.cuda_trace import CudaTrace

from .support import add, on_a_gpu

STEPS, TRACED = 200, [20, 21, 22, 23]


def run_with(step, ranks=1, plant=None, *, compute_capability=8, **options):
    """A run whose traced steps do `step(trace, rank)`."""
    write_run("run", ranks, STEPS, plant, traced=TRACED, **options)
    for rank in range(ranks):
        trace = CudaTrace(compute_capability=compute_capability)
        for _ in trace.steps(len(TRACED), TRACED[0]):
            step(trace, rank)
        facts = {"stream": "train", "epoch": 0, "rank": rank, "steps": TRACED, "partial": False}
        note = CycleNote(**facts, reason="schedule", path="gone", digest=msgspec.to_builtins(trace.digest()))
        frames.create(Path(f"run/loopprof/rank{rank:05d}-simulated.cycles"), note)
    return load("run")


def findings_with(*arguments, **options):
    return run_with(*arguments, **options).to_dict()["findings"]


def small_launches(trace, count, host=88):
    for _ in range(count):
        trace.launch(10, host=host)


def syncing(trace, rank, host=88):
    """35 ms of kernels, and then 15 ms of launches that could have been made while they ran."""
    trace.launch(35_000)
    with trace.span("Logger", "callback"), trace.frame("train.py(9): log"):
        trace.item()
    small_launches(trace, 150, host)


@pytest.mark.parametrize("host", [88, 188], ids=["as untraced", "slowed by tracing"])
def test_a_sync_costs_the_idle_time_of_untraced_steps(host):
    [found] = findings_with(lambda trace, rank: syncing(trace, rank, host))
    assert (found["kind"], found["subject"]) == ("host_sync", "aten::item")
    assert found["seconds"] == approx(STEPS * 0.0135, rel=0.03)
    assert found["where"] == {"file": "train.py", "line": 9, "function": "log"}


def test_without_stacks_a_sync_is_placed_in_its_callback():
    def step(trace, rank):
        trace.launch(35_000)
        with trace.span("Logger", "callback"):
            trace.item()
        small_launches(trace, 150)

    [found] = findings_with(step)
    assert "aten::item in Logger" in found["evidence"] and found["where"] is None
    assert "torch_prof_with_stack=True" in found["advice"]


def test_idle_time_that_only_tracing_causes_is_no_finding():
    def step(trace, rank):
        trace.launch(48_000)
        trace.item()
        small_launches(trace, 150)

    assert findings_with(step) == []


@pytest.mark.parametrize(("gigabytes", "advice"), [(8, "use a larger batch"), (72, "little room")])
def test_a_larger_batch_is_advised_only_where_it_fits(gigabytes, advice):
    def step(trace, rank):
        trace.reserve(gigabytes)
        small_launches(trace, 500)

    [found] = findings_with(step)
    assert (found["kind"], found["seconds"]) == ("gpu_idle", approx(STEPS * 0.045, rel=0.02))
    assert "500 times a step" in found["evidence"] and advice in found["advice"]


def test_a_slow_callback_is_not_blamed_again_for_the_idle_gpu():
    def step(trace, rank):
        small_launches(trace, 500)
        trace.work(60_000, "Callback0", "callback")

    slow, idle = findings_with(step, plant=add("Callback0", 0.06))
    assert (slow["kind"], idle["kind"]) == ("slow_callback", "gpu_idle")
    assert "torch.compile" in idle["advice"] and idle["seconds"] == approx(STEPS * 0.045, rel=0.03)


@pytest.mark.parametrize(
    ("memory", "pins", "advice"),
    [
        ("Pageable", False, "The loader has pin_memory=False"),
        ("Pageable", True, "these tensors are not pinned"),
        ("Pinned", True, "a stream of its own"),
    ],
)
def test_the_advice_on_copies_rests_on_the_loader(memory, pins, advice):
    def step(trace, rank):
        trace.copy(10_000, 50 * 10**6, memory)
        trace.launch(39_500)
        trace.synchronize()

    [found] = findings_with(step, loader={"pin_memory": pins})
    assert (found["kind"], found["seconds"]) == ("slow_copies", approx(STEPS * 0.01))
    assert "50.0 MB a step at 5.0 GB/s" in found["evidence"] and advice in found["advice"]


@pytest.mark.parametrize(
    ("call", "pins", "kind", "advice"),
    [
        ("hipMemcpyWithStream", False, "pageable", "Set pin_memory=True"),
        ("hipMemcpyWithStream", None, "blocking", "Set pin_memory=True"),
        ("hipMemcpyWithStream", True, "blocking", "pinned already"),
        ("hipMemcpyAsync", True, "pageable", "these tensors are not pinned"),
    ],
)
def test_rocm_does_not_name_pageable_memory(call, pins, kind, advice):
    def step(trace, rank):
        trace.rocm_copy(10_000, call)
        trace.launch(39_500)
        trace.synchronize()

    [found] = findings_with(step, loader={"pin_memory": pins})
    assert f"{kind} copies" in found["evidence"] and advice in found["advice"]


def test_a_trace_whose_gpu_records_stop_early_shows_no_idle_gpu():
    trace = CudaTrace()
    for number in trace.steps(5):
        if number < 2:
            trace.launch(20_000)
            trace.synchronize()
        else:
            trace.work(20_000, "aten::mm")
    report = load(trace.write()).to_dict()
    assert report["findings"] == []
    assert "records stop before the host's" in report["warnings"][0]


def test_work_on_the_cpu_after_the_last_launch_is_no_cut():
    trace = CudaTrace()
    for _ in trace.steps(1):
        trace.work(100, "aten::bmm")
        for operator in ("aten::bmm", "aten::mul_"):
            trace.launch(20_000, operator=operator)
        trace.work(100, "aten::mul_")
        trace.work(100, "aten::bmm")
    assert trace.digest().lost_kernels == 0


def test_a_pinned_copy_that_blocks_nothing_is_no_finding():
    def step(trace, rank):
        trace.copy(5_000, 50 * 10**6, "Pinned", waits=False)
        trace.rocm_copy(5_000, "hipMemcpyAsync", waits=False)
        trace.launch(39_500)

    assert findings_with(step) == []


@pytest.mark.parametrize(
    ("kernel", "capability", "advice"),
    [
        ("ampere_sgemm_128x64_nn", 8, "bfloat16"),
        ("volta_sgemm_128x64_nn", 7, "GradScaler"),
        ("maxwell_sgemm_128x64_nn", 6, None),
        ("sm80_xmma_gemm_tf32f32_tf32f32_f32_nn", 8, None),
        ("ampere_bf16_s16816gemm_bf16_128x64", 8, None),
    ],
)
def test_fp32_is_reported_where_the_card_has_a_faster_way(kernel, capability, advice):
    found = findings_with(lambda trace, rank: trace.launch(49_500, kernel), compute_capability=capability)
    assert [(one["kind"], advice in one["advice"]) for one in found] == [("full_precision", True)] * bool(
        advice
    )


def all_reducing(late_rank, late_us, transfer_us):
    def step(trace, rank):
        late = late_us * (rank == late_rank)
        with trace.span("backward", "phase"):
            trace.launch(49_500 - late_us - transfer_us + late)
            trace.all_reduce(transfer_us + late_us - late)
            trace.synchronize()

    return step


def test_a_rank_that_is_slow_only_in_backward_is_named():
    report = run_with(all_reducing(2, 15_000, 1000), ranks=4).to_dict()
    [found] = report["findings"]
    assert (found["kind"], found["rank"], found["subject"]) == ("straggler", 2, "backward")
    assert found["seconds"] == approx(STEPS * 0.015, rel=0.03)
    row = {"name": "nccl:all_reduce", "count": 4, "transfer_s": 0.004, "wait_s": 0.045, "last_rank": 2}
    assert report["collectives"] == [approx(row)]


def test_a_rank_that_the_timings_have_named_is_named_once():
    def step(trace, rank):
        trace.work(30_000 * (rank == 2))
        trace.launch(48_500)
        trace.all_reduce(1000 + 30_000 * (rank != 2))
        trace.synchronize()

    [found] = findings_with(step, ranks=4, plant=add("data", 0.03, ranks=2))
    assert (found["kind"], found["rank"], found["subject"]) == ("straggler", 2, "data")


def test_a_slow_transfer_is_no_ranks_fault():
    [found] = findings_with(all_reducing(None, 0, 20_000), ranks=2)
    assert (found["kind"], found["rank"], found["subject"]) == (
        "exposed_communication",
        None,
        "nccl:all_reduce",
    )
    assert found["seconds"] == approx(STEPS * 0.02) and "no_sync()" in found["advice"]


def test_text_and_csv_hold_the_idle_causes_and_the_collectives():
    def step(trace, rank):
        syncing(trace, rank)
        trace.all_reduce(100 + 100 * rank)

    summary = run_with(step, ranks=2)
    report, text = summary.to_dict(), str(summary)
    rows = {
        (row["kind"], row["name"]): row["total_s"] for row in csv.DictReader(io.StringIO(summary.to_csv()))
    }
    for cause, seconds in report["streams"]["train"]["gpu"]["idle_causes"].items():
        assert float(rows["gpu_idle", cause]) == seconds
    assert float(rows["collective_transfer", "nccl:all_reduce"]) == approx(0.0004)
    assert float(rows["collective_wait", "nccl:all_reduce"]) == approx(0.0002)
    assert "host_sync" in text.partition("GPU idle")[2]
    assert text.partition("last rank\n")[2].split()[:7] == [
        "nccl:all_reduce",
        "4",
        "400",
        "us",
        "200",
        "us",
        "0",
    ]


def test_traces_of_a_gpu_job_that_hold_no_kernels_get_a_warning():
    report = run_with(lambda trace, rank: trace.work(100, "aten::mm"), device=on_a_gpu()).to_dict()
    assert report["streams"]["train"]["gpu"] is None and "CUPTI" in report["warnings"][0]
