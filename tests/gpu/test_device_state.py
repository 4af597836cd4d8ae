"""Memory, allocator retries and the GPU's clock."""

import pytest
from pytest import approx

from composer_loopprof import Profiler
from composer_loopprof.record.collectors.system import SystemCounters

from .steps import Loop, kinds

pytestmark = pytest.mark.usefixtures("on_a_free_machine")


def run(gpu, step, steps=100):
    """Reads the system's counters in the middle of every step, as their thread might."""
    loop = Loop(gpu, sys_prof_stats_thread_interval_seconds=0.09)

    def with_counters(number):
        with loop.profiler.marker("forward"):
            gpu.launch(step(number))
            activations = gpu.memory.allocate(number * 10**8)
            gpu.wait()
            next(c for c in loop.profiler._recorder._parts.collectors if type(c) is SystemCounters).tick()
            gpu.memory.free(activations)

    return loop.run(with_counters, steps=steps)


@pytest.mark.parametrize("leak", [0, 10**7])
def test_only_memory_that_outlives_its_step_is_a_leak(gpu, leak):
    def step(_):
        gpu.memory.allocate(leak)
        return 0.1

    assert kinds(run(gpu, step)) == [("memory_growth", "GPU memory")] * bool(leak)


@pytest.mark.parametrize(("period", "extra_s", "lost_s"), [(10, 0.3, 3.0), (10, 0, None), (1, 0.3, 0)])
def test_allocator_retries_are_reported_with_their_cost(gpu, period, extra_s, lost_s):
    def step(number):
        if number % period == period - 1:
            gpu.retries += 1
            gpu.sleep(extra_s)
        return 0.1

    found = [(one["subject"], one["seconds"]) for one in run(gpu, step)["findings"]]
    assert found == ([] if lost_s is None else [("allocator", approx(lost_s, rel=0.05))])


@pytest.mark.parametrize(
    ("later_s", "utilization", "found"), [(0.2, 100, ["GPU clock"]), (0.1, 100, []), (0.2, 20, ["forward"])]
)
def test_a_clock_that_falls_is_reported_if_it_slows_a_busy_gpu(gpu, later_s, utilization, found):
    def step(number):
        if number == 100:
            gpu.megahertz, gpu.utilization = 990, utilization
        return 0.1 if number < 100 else later_s

    report = run(gpu, step, steps=500)
    assert kinds(report) == [("slowdown", subject) for subject in found]
    assert found != ["GPU clock"] or report["findings"][0]["seconds"] == approx(40, rel=0.05)


def test_a_gpu_that_nvml_does_not_know_gives_no_warning(gpu, monkeypatch, warned):
    monkeypatch.setattr("pynvml.nvmlDeviceGetHandleByUUID", {}.__getitem__)
    assert run(gpu, lambda _: 0.1, steps=5)["warnings"] == warned == []


def test_nvml_is_asked_again_after_a_failed_reading(gpu, monkeypatch):
    profiler = Profiler(folder="run", trace_streams=[])
    with profiler:
        read = profiler._recorder.collector(SystemCounters)._read
        for _ in profiler.iterate(range(1)):
            with monkeypatch.context() as patch:
                patch.setattr("pynvml.nvmlDeviceGetHandleByUUID", {}.__getitem__)
                assert "gpu" not in read()
            assert read()["gpu"] == {"utilization_percent": 100, "clock_mhz": 1_980}
