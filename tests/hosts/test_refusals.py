import pytest
import torch
from ignite.engine import Engine

from .jobs import emloop, fastai, lightning, transformers
from .jobs.parts import Descent, Net, nothing


@pytest.mark.parametrize(
    ("host", "arguments", "message"),
    [
        (object(), {}, "cannot attach to .*object: it must be .* Ignite Engine"),
        (Engine, {}, "cannot attach to the class Engine"),
        (Net(), {"stream": "val"}, r"profiler.iterate\(loader, stream"),
        (Net(), {"model": Net()}, "one model and one optimizer"),
        (Net(), {"optimizer": "adam"}, "optimizer must be a torch.optim.Optimizer, not a str"),
        (Descent(Net().parameters()), {"model": len}, "model must be a torch.nn.Module"),
        (Engine(lambda engine, batch: 0), {"stream": 3}, "stream must be a name, not 3"),
    ],
)
def test_bad_arguments(profiler, host, arguments, message):
    with pytest.raises(ValueError, match=message):
        profiler.attach(host, **arguments)
    assert not getattr(host, "_forward_hooks", None)


def test_torchscript(profiler):
    with pytest.raises(ValueError, match="TorchScript module takes no hooks"):
        profiler.attach(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)))


@pytest.mark.parametrize(
    ("make_host", "seam"),
    [
        (lambda: Engine(lambda engine, batch: 0), "_fire_event"),
        (lambda: fastai.Job(nothing).host, "_call_one"),
        (lambda: emloop.Job(nothing).host, "_run_epoch"),
        (lambda: lightning.Job(nothing).host, "_run"),
        (lambda: transformers.Job(nothing).host, "get_batch_samples"),
    ],
)
def test_a_version_without_a_seam(profiler, monkeypatch, make_host, seam):
    host = make_host()
    before = set(vars(host))
    monkeypatch.delattr(type(host), seam)
    with pytest.raises(ValueError, match=f"this version of .* cannot be profiled: it has no `{seam}`"):
        profiler.attach(host)
    assert set(vars(host)) == before


def test_a_model_for_a_trainer_that_knows_its_own(profiler):
    job = fastai.Job(nothing)
    with pytest.raises(ValueError, match="fastai knows its own model"):
        profiler.attach(job.host, model=job.model)


def test_lightnings_spawn_strategy(profiler):
    with pytest.raises(ValueError, match="use strategy='ddp'"):
        profiler.attach(lightning.Job(nothing, strategy="ddp_spawn", devices=2).host)


def test_a_composer_trainer_that_has_a_profiler(profiler):
    pytest.importorskip("composer")
    from .jobs import composer

    with pytest.raises(ValueError, match=r"Trainer\(profiler=...\)"):
        profiler.attach(composer.Job(nothing, profiler=profiler).host)
