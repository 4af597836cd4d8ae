"""A run that `auto_schedule` has not traced is traced in its last steps, if the trainer knows them."""

import pytest
import torch

from composer_loopprof import Profiler, load
from composer_loopprof.hosts.base.workload import Workload

from ..support.simulated_gpu import SimulatedGpu
from ..support.traces import traced_steps
from .jobs import job_of


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(Workload, "find_device", lambda workload: torch.device("cuda", 0))
    return SimulatedGpu(monkeypatch)


def host_bound(host, gpu, **options):
    """Gives an attached job of two epochs of six steps."""

    def on(place):
        if place in ("forward", "backward"):
            gpu.launch(0.01, host_s=0.1, kernels=20)

    job = job_of(host)(on, **options)
    job.attach(Profiler(folder="run"))
    return job


@pytest.mark.parametrize("host", ["composer", "lightning", "transformers", "ignite", "fastai"])
def test_a_host_bound_job_is_traced_only_at_its_end(host, gpu, monkeypatch, warned):
    monkeypatch.setattr("composer_loopprof.schedule.AutoSchedule.FIRST_STEP", 4)
    host_bound(host, gpu).run()
    report = load("run").to_dict()
    assert traced_steps("run") == [[9, 10]] and report["streams"]["train"]["kernels"] and not warned


@pytest.mark.parametrize("host", ["plain", "emloop"])
def test_a_loop_with_no_known_end_is_not_traced_and_not_warned(host, gpu, warned):
    host_bound(host, gpu).run()
    assert not gpu.trace.has_attached and not warned


@pytest.mark.parametrize("host", ["lightning", "transformers"])
@pytest.mark.parametrize(("steps", "traced"), [(5, [[3]]), (2, [[0]])])
def test_a_short_run_on_a_cpu_gets_its_trace(host, steps, traced, warned):
    job = job_of(host)(lambda place: None, max_steps=steps)
    job.attach(Profiler(folder="run"))
    job.run()
    assert traced_steps("run") == traced and not warned


@pytest.mark.parametrize("duration", ["5ba", "5sp"])
def test_composer_knows_its_end_in_any_unit(duration):
    job = job_of("composer")(lambda place: None)
    job.attach(Profiler(folder="run"))
    job.host.fit(duration=duration, reset_time=True)
    assert traced_steps("run") == [[3]]


def test_the_trials_of_lightnings_tuner_are_not_the_end(gpu):
    from lightning.pytorch.callbacks import LearningRateFinder

    job = host_bound(
        "lightning", gpu, callbacks=[LearningRateFinder(num_training_steps=5, update_attr=False)]
    )
    job.module.lr, attached = 0.1, []
    job.module.on_train_batch_start = lambda *_: attached.append(gpu.trace.has_attached)
    job.run()
    assert len(attached) > 10 and not any(attached[:10])


def test_the_frozen_epochs_of_fastai_are_not_the_end(gpu):
    job = host_bound("fastai", gpu)
    job.host.opt.frozen_idx = 1
    job.run()
    assert not gpu.trace.has_attached


def test_an_evaluation_is_not_the_end(gpu):
    job = host_bound("transformers", gpu)
    job.host.evaluate()
    assert not gpu.trace.has_attached
