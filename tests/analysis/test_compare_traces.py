"""Two folders of plain traces."""

from pathlib import Path

import pytest
from pytest import approx

from composer_loopprof import compare, load
from tests.support.cuda_trace import CudaTrace


def write(folder, load_us=0, softmax_us=10_000, steps=6):
    trace = CudaTrace()
    for _ in trace.steps(steps):
        trace.work(load_us)
        trace.launch(20_000)
        trace.launch(softmax_us, "softmax_warp_forward", "aten::_softmax")
        if load_us:
            trace.item()
    trace.write(f"{folder}/job.pt.trace.json")


def test_a_gpu_that_the_host_runs_ahead_of_is_compared_by_kernel_class(loopprof):
    write("a"), write("b", softmax_us=25_000)
    step = compare(load("a"), "b").to_dict()["streams"]["trace"]
    assert (step["a_s"], step["b_s"], step["verdict"]) == (approx(0.03, 0.01), approx(0.045, 0.01), "slower")
    changes = {
        name: row["change_s"] for name, row in step["gpu"]["kernel_classes"].items() if row["change_s"]
    }
    assert changes == approx({"reduction": 0.015})
    status, out, _ = loopprof("compare", "a", "b", "--fail-above", 10)
    assert status == 1 and "mainly in reduction kernels (10 ms -> 25 ms)" in out


def test_a_wait_for_data_is_the_cause_and_its_finding_goes():
    write("a", load_us=30_000), write("b", load_us=10)
    result = compare("a", "b").to_dict()
    step = result["streams"]["trace"]
    assert (step["verdict"], step["cause"]) == ("faster", "data")
    assert step["gpu"]["idle"]["change_s"] == approx(-0.03, 0.02)
    assert [row["kind"] for row in result["findings"]["gone"]] == ["input_bound"]


def test_the_late_rank_is_the_one_that_is_shown():
    for folder, late_us in (("a", 0), ("b", 30_000)):
        for rank in (0, 1):
            trace = CudaTrace(rank)
            for _ in trace.steps(6):
                trace.work(10 + late_us * rank)
                trace.launch(20_000)
                trace.all_reduce(1000 + late_us * (1 - rank))
                trace.item()
            trace.write(f"{folder}/rank{rank}.json")
    assert "Main cause: data on rank 1." in " ".join(str(compare("a", "b")).split())


def test_traces_of_a_cpu_are_compared_by_operator():
    for folder, length in (("a", 1000), ("b", 9000)):
        trace = CudaTrace()
        for _ in trace.steps(6):
            trace.work(5000, "aten::mm"), trace.work(length, "aten::sort")
        trace.write(f"{folder}/job.pt.trace.json")
    [row] = compare("a", "b").to_dict()["streams"]["trace"]["operators"]
    assert (row["name"], row["change_s"]) == ("aten::sort", approx(0.008))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("a", "name a second"), ("a a --run-b 1", "no runs to choose"), ("a bare", "traces of B have no steps")],
)
def test_what_cannot_be_compared_says_why(loopprof, arguments, cause):
    write("a")
    (bare := CudaTrace()).launch(1000)
    bare.write("bare/job.pt.trace.json")
    status, _, err = loopprof("compare", *arguments.split())
    assert status == 2 and cause in err


def test_a_trace_that_cannot_be_read_fails_the_gate():
    write("a"), write("b")
    Path("b/other.pt.trace.json").touch()
    assert compare("a", "b", fail_above=50).to_dict()["flaws"] == ["B is damaged"]


def test_workers_for_a_real_resnet(gpu_traces):
    result = compare(*(gpu_traces / f"kineto/resnet50_workers{count}.json.gz" for count in (0, 4))).to_dict()
    step = result["streams"]["trace"]
    assert (step["a_steps"], step["b_steps"], step["verdict"], step["cause"]) == (6, 6, "faster", "data")
    assert [row["kind"] for row in result["findings"]["gone"]] == ["input_bound"]
