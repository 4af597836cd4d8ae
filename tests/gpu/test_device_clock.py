"""Device time, against a simulated asynchronous device and, where there is one, a real GPU."""

import time
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from composer_loopprof import Profiler, cyclic_schedule, load
from tests.support.core import open_pass, recorded, short_run, step
from tests.support.simulated_gpu import SimulatedGpu
from tests.support.traces import names, spans, trace_paths


def real_gpu():
    def spin(cycles):
        began = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        return time.perf_counter() - began

    spin(10**8)
    cycles_per_s = 10**8 / spin(10**8)
    return SimpleNamespace(
        launch=lambda seconds: torch.cuda._sleep(round(seconds * cycles_per_s)),
        wait=torch.cuda.synchronize,
        sleep=time.sleep,
    )


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch, card_to_itself):
    return SimulatedGpu(monkeypatch) if request.param == "simulated" else real_gpu()


def train(gpu, steps=20, profiler=None, device=0, **work):
    profiler = profiler or Profiler(trace_streams=[])
    with recorded(profiler, device=torch.device("cuda", device)) as recording:
        stream = open_pass(recording)
        for number in range(steps):
            with step(recording, stream, number):
                for phase, action in work.items():
                    with profiler.marker(phase):
                        action()
        gpu.wait()
    return load("run").to_dict()["streams"]["train"]


def test_a_kernel_is_charged_to_the_phase_that_launched_it(gpu):
    def launch():
        gpu.launch(0.05)
        gpu.sleep(0.001)

    phases = train(gpu, forward=launch, optimizer=gpu.wait)["phases"]
    assert phases["forward"]["p50_s"] < 0.01 and phases["optimizer"]["p50_s"] == approx(0.05, rel=0.2)
    assert phases["forward"]["device"]["p50_s"] == approx(0.05, rel=0.2)
    assert phases["optimizer"]["device"]["p50_s"] < 0.01
    assert phases["forward"]["device"]["count"] == 20


@pytest.mark.parametrize(("kernel_s", "lost_s"), [(0.05, 0), (0.01, 0.02)])
def test_data_wait_is_lost_only_while_the_gpu_is_idle(gpu, kernel_s, lost_s, loopprof):
    def forward():
        gpu.wait()
        gpu.launch(kernel_s)

    waits = train(gpu, data=lambda: gpu.sleep(0.03), forward=forward)["data_wait"]
    # Nothing is queued yet while the first batch is read.
    assert waits["lost_s"] == approx(0.03 + 19 * lost_s, abs=0.06)
    assert waits["covered_s"] == approx(19 * (0.03 - lost_s), abs=0.06)
    assert "covered by queued work" in loopprof("report", "run")[1]


def test_events_are_pooled_and_only_the_ranks_own_device_is_used(monkeypatch, warned):
    gpu = SimulatedGpu(monkeypatch)
    train(gpu, 500, device=3, forward=lambda: gpu.launch(0.01), backward=gpu.wait)
    assert gpu.events_made < 20 and gpu.devices_used == {3} and not warned


def test_cuda_is_left_alone_during_graph_capture(monkeypatch, warned):
    gpu = SimulatedGpu(monkeypatch)
    train(
        gpu,
        data=lambda: setattr(gpu, "is_capturing", True),
        forward=lambda: gpu.sleep(0.01),
        loss=lambda: setattr(gpu, "is_capturing", False),
    )
    assert not warned


def test_a_cpu_run_leaves_cuda_alone_and_reports_no_device_time(monkeypatch):
    gpu = SimulatedGpu(monkeypatch, is_in_use=False)
    short_run(Profiler())
    train = load("run").to_dict()["streams"]["train"]
    assert not gpu.events_made and not gpu.devices_used
    assert "data_wait" not in train and "device" not in train["phases"]["forward"]


def test_steps_that_stay_slower_after_a_cycle_are_reported(clock, loopprof):
    profiler = Profiler(cyclic_schedule(skip_first=20))
    with recorded(profiler) as recording:
        stream = open_pass(recording)
        for number in range(60):
            with step(recording, stream, number):
                clock.advance(100 if number < 20 else 115)
    assert load("run").to_dict()["overhead"]["slower_after_cycle"] == approx(0.15, abs=0.01)
    text = " ".join(loopprof("report", "run")[1].split())
    assert "stayed 15% slower" in text and "CUPTI" not in text


def test_on_a_gpu_cupti_is_named_as_the_cause_of_that(monkeypatch, loopprof):
    gpu, seconds = SimulatedGpu(monkeypatch), iter([0.1] * 20 + [0.115] * 40)
    train(gpu, 60, Profiler(cyclic_schedule(skip_first=20)), forward=lambda: gpu.sleep(next(seconds)))
    assert "TEARDOWN_CUPTI" in loopprof("report", "run")[1]


def test_a_trace_holds_its_steps_kernels(gpu):
    report = train(gpu, 8, Profiler(cyclic_schedule()), forward=lambda: gpu.launch(0.05), optimizer=gpu.wait)
    [path] = trace_paths("run")
    assert [span["dur"] for span in spans(path, "kernel")] == [approx(50_000, rel=0.3)] * 4
    assert report["kernels"][0]["phase"] == "forward" and names(path, "runtime")
