import pytest
from ignite.engine import Engine

from .jobs import job_of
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


@pytest.mark.parametrize(
    ("name", "seam"),
    [
        ("ignite", "_fire_event"),
        ("fastai", "_call_one"),
        ("emloop", "_run_epoch"),
        ("lightning", "_run"),
        ("transformers", "get_batch_samples"),
        ("composer", "_iter_dataloader"),
    ],
)
def test_a_version_without_a_seam(profiler, monkeypatch, name, seam):
    host = job_of(name)(nothing).host
    before = set(vars(host))
    monkeypatch.delattr(type(host), seam)
    with pytest.raises(ValueError, match=f"this version of .* cannot be profiled: it has no `{seam}`"):
        profiler.attach(host)
    assert set(vars(host)) == before


def test_a_model_for_a_trainer_that_knows_its_own(profiler):
    job = job_of("lightning")(nothing)
    with pytest.raises(ValueError, match="Lightning knows its own model"):
        profiler.attach(job.host, model=job.model)


def test_lightnings_spawn_strategy(profiler):
    with pytest.raises(ValueError, match="use strategy='ddp'"):
        profiler.attach(job_of("lightning")(nothing, strategy="ddp_spawn", devices=2).host)


def test_a_composer_trainer_that_has_a_profiler(profiler):
    trainer = job_of("composer")(nothing, profiler=profiler).host
    with pytest.raises(ValueError, match=r"Trainer\(profiler=...\)"):
        profiler.attach(trainer)


@pytest.mark.parametrize(
    "misplace",
    [
        lambda profiler: job_of("lightning")(nothing, profiler=profiler).run(),
        lambda profiler: job_of("lightning")(nothing, callbacks=[profiler]).run(),
        lambda profiler: (job := job_of("transformers")(nothing)).host.add_callback(profiler) or job.run(),
    ],
)
def test_a_profiler_in_the_wrong_argument_says_where_it_goes(profiler, misplace):
    with pytest.raises(AttributeError, match=r"profiler\.attach\(trainer\)"):
        misplace(profiler)
