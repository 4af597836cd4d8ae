"""Which device is timed, and what is said of one that cannot be."""

import gc
import weakref

import pytest
import torch

from composer_loopprof import Profiler, load
from tests.hosts.jobs import job_of
from tests.hosts.jobs.parts import nothing
from tests.support.simulated_gpu import SimulatedGpu

from .steps import MS, Loop, kinds, ms


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("moves_at", ["before", "in the block", 0, 5])
def test_the_gpu_is_found_wherever_and_whenever_the_model_moves(monkeypatch, index, moves_at):
    gpu = SimulatedGpu(monkeypatch, index, is_in_use=moves_at == "before")
    profiler = Profiler(folder="run", trace_streams=[])
    with profiler:
        gpu.is_in_use |= moves_at == "in the block"
        for number in profiler.iterate(range(30)):
            gpu.is_in_use |= moves_at == number
            with profiler.marker("forward"):
                gpu.launch(30 * MS)
            gpu.wait()
    report = load("run").to_dict()
    machine, forward = report["run"]["machine"], report["streams"]["train"]["phases"]["forward"]["device"]
    assert (machine["gpu"], machine["gpu_memory_gb"]) == ("simulated", 80)
    assert (forward["count"], forward["p50_s"]) == ({0: 29, 5: 23}.get(moves_at, 30), ms(30))
    assert gpu.devices_used == {index}, "any other device would get a context"


class Elsewhere(torch.nn.Module):
    """Says that its weights are on another device."""

    def __init__(self, device):
        super().__init__()
        facts = {"is_cpu": False, "is_meta": False, "requires_grad": False, "device": torch.device(device)}
        self.weights = type("Weights", (), facts)

    def parameters(self):
        return [self.weights]


def test_the_models_own_device_goes_before_others_that_hold_memory(gpu):
    loop, model = Loop(gpu), Elsewhere("cuda:3")
    with loop.profiler.attach(model):
        loop.run(lambda _: None, steps=3)
    assert gpu.devices_used == {3}


@pytest.mark.parametrize("device", ["mps", "xpu", "hpu", "xla", None])
def test_another_accelerator_gets_a_warning_and_no_finding_from_host_time(monkeypatch, device, warned):
    gpu = SimulatedGpu(monkeypatch, is_in_use=False)
    loop = Loop(gpu)
    if device:
        model = Elsewhere(device)  # the profiler does not keep it alive
        loop.profiler.attach(model)
    else:
        monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    report = loop.run(lambda _: loop.forward_and_backward(), fetch=gpu.wait)
    assert report["streams"]["train"]["phases"]["data"]["share"] > 0.8
    assert kinds(report) == [] and not gpu.events_made
    assert len(report["warnings"]) == len(warned) == 1 and f"runs on {(device or 'xpu').upper()}" in warned[0]
    assert "no all-clear" in str(load("run"))


def test_looking_for_the_device_keeps_no_trainer_alive():
    job, profiler = job_of("ignite")(nothing), Profiler(trace_streams=[])
    handles = job.attach(profiler)
    job.run()
    for handle in handles:
        handle.remove()
    model = weakref.ref(job.model)
    del job, handles, handle
    gc.collect()
    assert model() is None
