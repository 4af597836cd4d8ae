"""What must hold on every host when the work runs on a GPU. Here that is a simulated one."""

import gc
from collections import Counter

import pytest
import torch
from pytest import approx

from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.hosts.base.workload import Workload

from ..support import traces
from ..support.simulated_gpu import ASSERT, SimulatedGpu
from .jobs import TRAINERS, job_of
from .jobs.parts import BATCHES

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

KERNEL_S = {"forward": 30, "backward": 60, "optimizer": 3, "callback": 10, "eval forward": 20}


@pytest.fixture(params=["plain", *TRAINERS, "composer"])
def make_job(request):
    return job_of(request.param)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(Workload, "find_device", lambda workload: torch.device("cuda", 1))
    return SimulatedGpu(monkeypatch, index=1)


def run(job, gpu):
    profiler = Profiler(cyclic_schedule(wait=1, warmup=1, active=2), folder="run")
    job.attach(profiler)
    with gpu.run_torch():
        job.run()
    return load("run").to_dict()


def test_work_is_charged_to_the_part_that_launched_it(make_job, gpu, capsys):
    def on(place):
        if place in KERNEL_S:
            gpu.launch(KERNEL_S[place], name=place)
        # Reading a value waits for all that is queued.
        if place in ("quick callback", "data", "eval data") or (place == "eval forward" and is_last()):
            torch.ones(1).item()

    def is_last():
        evaluated.append(None)
        return len(evaluated) == 4

    evaluated, job = [], make_job(on)
    gc.disable()
    try:
        report = run(job, gpu)
        assert gpu.events_made and not gpu.events_alive, "a forked worker could free one that is left"
    finally:
        gc.enable()

    train = report["streams"]["train"]
    expected = {"forward": 30, "backward": 60, "optimizer": 3} | (
        {"callbacks": 10} if job.slow_callback else {}
    )
    on_device = {name: round(row["device"]["p50_s"] or 0) for name, row in train["phases"].items()}
    assert {name: seconds for name, seconds in on_device.items() if seconds} == expected
    assert train["phases"]["backward"]["p50_s"] < 1, "the host only launches it"
    assert train["step"]["device"]["count"] == 2 * BATCHES
    assert report["streams"][job.eval_stream]["phases"]["forward"]["device"]["p50_s"] == approx(20, abs=0.5)
    # Those that the warm-up step left in the queue are in no phase.
    kernels = {
        (row["name"], row["phase"]) for row in train["kernels"] if row["name"] in KERNEL_S and row["phase"]
    }
    assert kernels == {(name.removesuffix("s"), name) for name in expected}
    path = traces.trace_paths("run")[0]
    assert len({span["tid"] for span in traces.spans(path, "phase")}) == 1, (
        "all on the training thread's track"
    )
    blamed = [finding["subject"] for finding in report["findings"] if finding["kind"] == "slow_callback"]
    assert blamed == ([job.slow_callback[0]] if job.slow_callback else [])
    assert not [finding for finding in report["findings"] if finding["kind"] == "input_bound"]
    assert capsys.readouterr().err.partition("per step")[2].splitlines()[1].split()[0] == "backward"
    assert gpu.devices_used == {1}


def test_a_cuda_error_in_a_traced_step_is_the_jobs_own_and_leaves_a_partial_trace(make_job, gpu, warned):
    seen = Counter()

    def on(place):
        seen[place] += 1
        gpu.has_failed |= place == "forward" and seen[place] == 4

    with pytest.raises(RuntimeError, match=ASSERT) as raised:
        run(make_job(on), gpu)

    assert any(entry.name == "forward" for entry in raised.traceback)
    assert traces.traced_steps("run") == [[2, 3]]
    assert [trace["partial"] for trace in load("run").to_dict()["traces"]] == [True]
    assert not torch.autograd._profiler_enabled() and not gpu.events_alive
    assert len(warned) == 1 and "an error in the job's own work" in warned[0]


def test_composer_logs_device_time(gpu):
    make_job = job_of("composer")
    from composer.loggers import InMemoryLogger

    logger = InMemoryLogger()
    run(
        make_job(lambda place: gpu.launch(KERNEL_S.get(place, 0) * (place != "callback")), loggers=logger),
        gpu,
    )
    logged = {name.removeprefix("loopprof/train/"): values[0][1] for name, values in logger.data.items()}
    assert logged["backward_s"] == approx(60 * BATCHES, abs=1)
    assert logged["host/backward_s"] < 1 and logged["host/optimizer_s"] > 80 * BATCHES
