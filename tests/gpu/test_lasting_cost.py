"""Tracing kernels slows every later launch. The default avoids that, and no report bills it to the job."""

import json
import re

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from composer_loopprof import auto_schedule, cyclic_schedule, load
from composer_loopprof.record.collectors import SystemCounters

from .steps import MS, Loop, kinds

pytestmark = pytest.mark.usefixtures("on_a_free_machine")


@pytest.fixture
def gpu(gpu):
    gpu.lasting_slowdown = 0.2
    return gpu


def loop_on(gpu, schedule=None, **settings):
    """It takes no stack samples, which would blame the simulator's own code."""
    return Loop(gpu, is_traced=True, schedule=schedule, sample_stacks=False, **settings)


def host_bound(loop, gpu_ms=2):
    """30 ms of launches."""
    return lambda _: loop.phase("forward", gpu_ms, 10) or loop.phase("backward", 2 * gpu_ms, 20)


def run_with_readings(loop, step, utilization, steps):
    """NVML is read every half second of real time, of which a simulated run has too little."""
    loop.gpu.utilization = utilization

    def step_and_read(number):
        step(number)
        if number % 10 == 9:
            loop.profiler._recorder.collector(SystemCounters).tick()

    return loop.run(step_and_read, steps=steps)


def traced(report):
    return [trace["steps"] for trace in report["traces"]]


def test_a_host_bound_job_is_not_slowed_and_still_learns_that_its_gpu_waits(gpu, warned):
    loop = loop_on(gpu)
    report = loop.run(host_bound(loop), steps=600)

    assert not gpu.trace.has_attached and not warned
    assert report["streams"]["train"]["wall_s"] == approx(600 * 30 * MS, rel=0.015)
    [finding] = report["findings"]
    assert finding["kind"] == "gpu_idle" and "idle for up to" in finding["evidence"]
    assert finding["expected_step_s"] is None and report["streams"]["train"]["gpu"] is None
    [why] = [sentence for sentence in report["not_checked"] if "auto_schedule took no trace" in sentence]
    assert re.search("an estimated (19|20)%", why) and "loopprof capture" in why


def test_a_schedule_that_is_given_is_followed_whatever_it_costs(gpu):
    loop = loop_on(gpu, cyclic_schedule(skip_first=8, active=2))
    report = loop.run(host_bound(loop), steps=600)
    assert traced(report) == [[9, 10]]
    assert report["streams"]["train"]["wall_s"] == approx(1.2 * 600 * 30 * MS, rel=0.015)


def test_a_pause_in_a_busy_job_is_not_taken_for_its_usual_utilization(gpu):
    loop = loop_on(gpu)
    launch = host_bound(loop, gpu_ms=8.5)

    def step(number):
        gpu.utilization = 0 if 40 <= number < 70 else 85
        launch(number)

    assert kinds(run_with_readings(loop, step, 85, steps=100)) == []


@pytest.mark.parametrize(("utilization", "idle_ms"), [(20, [24]), (85, [])])
def test_the_utilization_gives_an_estimate_of_the_idle_time(gpu, utilization, idle_ms):
    loop = loop_on(gpu)
    findings = run_with_readings(loop, host_bound(loop), utilization, steps=100)["findings"]
    assert [finding["seconds"] / 100 / MS for finding in findings] == approx(idle_ms, rel=0.05)
    assert all("an estimated" in finding["evidence"] for finding in findings)


@pytest.mark.parametrize("reads_the_loss", [False, True])
def test_a_gpu_bound_job_gets_its_kernels(gpu, reads_the_loss):
    loop = loop_on(gpu)

    def step(_):
        loop.forward_and_backward()
        loop.phase("optimizer", 3, 2)
        if reads_the_loss:
            gpu.wait()

    report = loop.run(step, steps=40)
    assert traced(report)[0] == [9, 10] and report["streams"]["train"]["kernels"]
    assert kinds(report) == [] and report["overhead"]["after_tracing_s"] is None


def test_a_wait_at_the_start_of_forward_is_not_taken_for_launching(gpu):
    loop = loop_on(gpu)

    def step(_):
        with loop.profiler.marker("forward"):
            gpu.wait()
            gpu.launch(15 * MS, 4 * MS, kernels=8)
        loop.phase("backward", 30, 8)

    assert traced(loop.run(step, steps=20))[0] == [9, 10]


@pytest.mark.parametrize(
    ("gpu_ms", "host_ms", "waits", "utilization", "is_traced"),
    [(40, 10, False, 100, True), (40, 10, True, 99, True), (5, 30, False, 17, False)],
    ids=["runs ahead", "reads the loss", "host-bound"],
)
def test_a_step_that_is_one_phase(gpu, gpu_ms, host_ms, waits, utilization, is_traced):
    def step(_):
        gpu.launch(gpu_ms * MS, host_ms * MS, kernels=20)
        if waits:
            gpu.wait()

    report = run_with_readings(loop_on(gpu), step, utilization, steps=40)
    assert bool(report["traces"]) == is_traced
    assert kinds(report) == ([] if is_traced else [("gpu_idle", "gpu")])


def test_a_host_that_barely_keeps_up_is_not_traced(gpu):
    """Its lead of 20 ms would be used up after a few slower steps."""
    loop = loop_on(gpu)

    def step(number):
        gpu.launch(20 * MS * (number == 0))
        loop.phase("forward", 10, 10)
        loop.phase("backward", 20, 19.9)

    report = loop.run(step, steps=70)
    assert traced(report) == [] and kinds(report) == []


@pytest.mark.parametrize(("workers", "steps"), [(1, [[33, 34]]), (0, [])])
def test_a_wait_for_the_loaders_workers_is_time_to_spare(gpu, workers, steps):
    class Loader(DataLoader):
        def __iter__(self):
            for number in range(40):
                gpu.sleep(50 * MS)
                yield number

    loop = loop_on(gpu)
    with loop.profiler:
        for number in loop.profiler.iterate(Loader(range(40), num_workers=workers)):
            host_bound(loop)(number)
    report = load("run").to_dict()
    assert traced(report) == steps and kinds(report)[0] == ("input_bound", "data")


def test_a_larger_budget_allows_the_lasting_cost(gpu):
    loop = loop_on(gpu, auto_schedule(0.25))
    assert traced(loop.run(host_bound(loop), steps=14)) == [[9, 10]]


def test_a_request_is_served_and_the_usual_budget_holds_from_then_on(gpu):
    loop = loop_on(gpu, auto_schedule(0.1), trace_on_slowdown=2.0)
    step = host_bound(loop)
    report = loop.run(lambda number: step(number) or gpu.sleep(0.1 * (30 <= number < 36)), steps=270)
    reasons = [trace["reason"].partition(":")[0] for trace in report["traces"]]
    assert reasons[:2] == ["slowdown", "schedule"]


@pytest.mark.parametrize(("drift", "gpu_ms", "steps"), [(1e-3, 2, []), (-1e-3, 14, [[17, 18]])])
def test_clocks_that_drift_apart_change_no_verdict(gpu, monkeypatch, drift, gpu_ms, steps):
    elapsed = torch.cuda.Event.elapsed_time
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda *events: elapsed(*events) * (1 + drift))
    loop = loop_on(gpu)

    def step(number):
        if number == 5:  # the clocks are then 0.6 s apart, and the GPU is still behind
            gpu.launch(600.2 if steps else 0)
            gpu.sleep(600)
        host_bound(loop, gpu_ms)(number)

    assert traced(loop.run(step, steps=20)) == steps


@pytest.mark.parametrize("skip_first", [0, 100], ids=["estimated", "measured"])
def test_idle_time_that_a_trace_causes_is_the_profilers(gpu, skip_first):
    """The GPU is idle for 20% of a step before the trace, and for 33% after it."""
    loop = loop_on(gpu, cyclic_schedule(skip_first, active=2))
    report = loop.run(host_bound(loop, gpu_ms=8), steps=300)
    assert kinds(report) == []
    assert report["overhead"]["after_tracing_s"] == approx((300 - skip_first) * 6 * MS, rel=0.1)
    assert report["overhead"]["total_s"] > report["overhead"]["after_tracing_s"]
    assert "CUPTI stays attached" in " ".join(str(load("run")).split())


def test_a_stream_that_is_slowed_by_the_trace_of_another_is_not_billed(gpu):
    """Evaluation would leave the GPU idle for 20% of a step, and now does for 33%."""
    loop = loop_on(gpu)
    with loop.profiler:
        for _ in loop.profiler.iterate(range(20)):
            loop.forward_and_backward()
        gpu.wait()
        gpu.utilization = 67
        for _ in loop.profiler.iterate(range(100), "val"):
            host_bound(loop, gpu_ms=8)(0)
            loop.profiler._recorder.collector(SystemCounters).tick()
    report = load("run").to_dict()
    assert traced(report) == [[9, 10]] and kinds(report) == []
    assert report["overhead"]["after_tracing_s"] == approx(100 * 6 * MS, rel=0.1)


def test_a_phase_that_a_trace_slows_is_no_slowdown(gpu):
    loop = loop_on(gpu, cyclic_schedule(60, active=2))
    gpu.lasting_slowdown = 0

    def step(_):
        """Backward grows by more than the rule's limit, as it did on a real card."""
        with loop.profiler.marker("forward"):
            gpu.launch(0.36, 0.4, kernels=20)
        with loop.profiler.marker("backward"):
            gpu.launch(0.54, 0.6 * (1 + 0.35 * gpu.trace.has_attached), kernels=20)

    assert kinds(loop.run(step, steps=150)) == []


@pytest.mark.parametrize(("skip_first", "verdict", "warns"), [(20, "same", False), (0, "slower", True)])
def test_compare_leaves_the_lasting_cost_out_or_warns_of_it(gpu, loopprof, skip_first, verdict, warns):
    for folder, schedule in ("a", None), ("b", cyclic_schedule(skip_first, active=2)):
        loop = loop_on(gpu, schedule, folder=folder)
        loop.run(host_bound(loop))
    comparison = json.loads(loopprof("compare", "a", "b", "--format", "json")[1])
    assert comparison["streams"]["train"]["verdict"] == verdict
    assert any("B was traced before" in warning for warning in comparison["warnings"]) == warns
