import pytest
from emloop.hooks import SaveEvery, StopAfter

from .jobs.emloop import Job
from .jobs.parts import nothing
from .reading import callbacks, calls_and_seconds, markers, phases, steps


def test_epoch_zero_is_not_training(profiler, plant):
    job = Job(plant(forward=100, eval_forward=200), skip_zeroth_epoch=False)
    profiler.attach(job.host)
    job.run()
    assert steps(profiler) == {"train": 12, "train_eval": 6, "eval": 6}
    assert calls_and_seconds(markers(profiler)["model.run"]) == (12, 1200)
    assert (phases(profiler), phases(profiler, "train_eval")) == ({"other": 1200}, {"forward": 1200})


@pytest.mark.parametrize("buffer", [0, 2])
def test_evaluation_alone(profiler, plant, buffer):
    job = Job(plant(eval_forward=100), buffer=buffer)
    profiler.attach(job.host)
    job.host.run_evaluation("eval")
    assert steps(profiler) == {"eval": 2}
    assert calls_and_seconds(markers(profiler, "eval")["model.run"]) == (2, 200)
    assert {("Note", "after_batch"), ("StopAfter", "after_epoch")} <= set(callbacks(profiler, "eval"))


def test_saving_is_the_checkpoint_phase(profiler, plant):
    job = Job(plant(checkpoint=100))
    job.host._hooks.append(SaveEvery(model=job.wrapped))
    job.attach(profiler)
    job.run()
    assert phases(profiler) == {"checkpoint": 200}


def test_a_stop_in_mid_epoch_is_normal_flow(profiler):
    job = Job(nothing, hooks=[StopAfter(iterations=4)])
    job.attach(profiler)
    job.run()
    assert steps(profiler) == {"train": 4}


def test_epochs_that_the_user_drives(profiler):
    job = Job(nothing)
    job.attach(profiler)
    job.host.epoch(["train"], [job.host._dataset.eval_stream()])
    assert steps(profiler) == {"train": 6, "eval": 2}
