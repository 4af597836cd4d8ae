"""Running out of memory on the simulated GPU, and the history that names the lines."""

import linecache
import pickle
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.cuda import _memory_viz

from composer_loopprof import Profiler, load
from composer_loopprof.record.memory.failures import failed_allocation
from tests.support.simulated_gpu import SimulatedGpu

GB = 10**9


@pytest.fixture
def memory(monkeypatch):
    return SimulatedGpu(monkeypatch).memory


def run(step, steps=30, evaluate=None):
    profiler = Profiler(folder="run", trace_streams=[])
    with suppress(torch.OutOfMemoryError), profiler:
        for number, _ in enumerate(profiler.iterate([torch.ones(32)] * steps)):
            with profiler.marker("forward"):
                step(number)
        for number, _ in enumerate(profiler.iterate([torch.ones(64)] * steps, "eval") if evaluate else ()):
            evaluate(number)
    return load("run").to_dict()


def cause_in(report):
    finding = report["findings"][0]
    assert finding["kind"] == "out_of_memory" and not report["warnings"]
    return finding["subject"], linecache.getline(finding["where"]["file"], finding["where"]["line"]).strip()


def test_a_first_step_that_is_too_large_names_what_held_the_rest_and_leaves_a_snapshot(memory):
    def step(_):
        memory.allocate(30 * GB)
        memory.allocate(20 * GB)

    memory.fraction = 0.5
    report = run(step)
    assert cause_in(report) == ("too large", "memory.allocate(20 * GB)")
    evidence, line = report["findings"][0]["evidence"], step.__code__.co_firstlineno + 1
    assert "in step 0 of train, in the phase forward" in evidence and "the 40 GB that set_per" in evidence
    assert f"30 GB at test_on_a_gpu.py:{line} in step" in evidence
    assert 12 <= report["findings"][0]["fix"]["value"] <= 32 * 39 // 50
    [path] = Path("run").rglob("*.pickle")
    snapshot = pickle.loads(path.read_bytes())
    assert "total_allocated: 28.9GiB" in _memory_viz.segsum(snapshot) and _memory_viz.trace_plot(snapshot)
    assert cause_in(load(path).to_dict()) == cause_in(report) and memory.history is None


@pytest.mark.parametrize("stream", ["train", "eval"])
def test_growth_names_the_line_whose_allocations_stay(memory, stream):
    def leak(_):
        passing = memory.allocate(9 * GB)
        memory.allocate(4 * GB)
        memory.free(passing)

    report = run(leak) if stream == "train" else run(lambda _: None, evaluate=leak)
    assert cause_in(report) == ("growing", "memory.allocate(4 * GB)")
    evidence = report["findings"][0]["evidence"]
    assert f"in step 17 of {stream}" in evidence and "by 4 GB a step" in evidence
    assert "memory_growth" not in [finding["kind"] for finding in report["findings"]]


def test_growth_that_has_not_run_out_says_when_it_will_and_pays_for_few_stacks(memory):
    [finding] = run(lambda _: memory.allocate(GB // 2), steps=60)["findings"]
    assert (finding["kind"], finding["where"]["function"]) == ("memory_growth", "<lambda>")
    assert "500 MB a step, so it runs out in about 97 more steps" in finding["evidence"]
    assert memory.allocations_with_stacks <= 6


def test_sizes_that_only_vary_are_no_growth(memory):
    held = [memory.allocate(1)]

    def step(number):
        memory.free(held.pop())
        held.append(memory.allocate([9, 2, 7, 1, 3, 5, 7, 9, 80][number] * GB))

    assert cause_in(run(step))[0] == "too large"


@pytest.mark.parametrize(
    ("what", "subject"), [("stranded", "fragmented"), ("other_processes", "other process")]
)
def test_memory_that_the_job_does_not_hold_is_named_only_if_it_would_have_been_enough(memory, what, subject):
    setattr(memory, what, 40 * GB)
    assert cause_in(run(lambda _: memory.allocate(39 * GB)))[0] == subject
    assert cause_in(run(lambda _: memory.allocate(90 * GB)))[0] == "too large"


def test_in_a_container_the_jobs_own_process_is_not_taken_for_another():
    message = (
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 40.00 GiB of which "
        "1.00 GiB is free. Process 77 has 9.00 GiB memory in use. Process 78 has 30.00 GiB memory in use. Of "
        "the allocated memory 29.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved by PyTorch but "
        "unallocated."
    )
    card = failed_allocation(torch.OutOfMemoryError(message)).memory
    assert (card.device, card.outside_bytes, card.other_processes_bytes) == ("cuda:1", 2**29, 9 * 2**30)


def test_a_caught_error_is_no_failure_and_usual_steps_record_no_stacks(memory):
    def step(_):
        with suppress(torch.OutOfMemoryError):
            memory.allocate(90 * GB)
        memory.free(memory.allocate(GB))

    report = run(step)
    assert (report["state"], report["findings"], memory.allocations_with_stacks) == ("finished", [], 2 * 2)


@pytest.mark.parametrize("first_step", [-1, 0, 5])
def test_a_jobs_own_history_has_all_its_events_and_none_of_ours(memory, first_step):
    def step(number):
        if number == first_step:
            torch.cuda.memory._record_memory_history()
        memory.allocate(GB)

    step(-1)
    run(step)
    assert [event["action"] for event in memory.history].count("alloc") == 30 - first_step


def test_a_run_without_a_trace_has_the_lines_of_its_start_up_steps(memory):
    def forward():
        return memory.allocate(8 * GB)

    def backward(activations):
        memory.free(memory.allocate(2 * GB))
        memory.free(activations)

    peak = run(lambda _: backward(forward()))["memory"]
    assert (peak["peak_bytes"], peak["phase"], peak["parts"]["activations"]) == (11 * GB, "backward", 10 * GB)
    assert peak["sources"][0]["where"]["function"] == "forward" and 200 < peak["largest_batch"] <= 32 * 7.83
