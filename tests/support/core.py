"""Driving the core directly, as a host does."""

from contextlib import contextmanager
from types import SimpleNamespace

from composer_loopprof.record.job import Job
from composer_loopprof.record.passes import Timestamp


@contextmanager
def recording(profiler, **job):
    with profiler._recorder.recording(Job("test", "run", **job)) as call:
        yield call


def open_pass(call, name="train", epoch=0):
    return call.open_pass(name, epoch, SimpleNamespace(timestamp=Timestamp(), dataloader_len=None), {})


@contextmanager
def step(call, stream, number):
    stream.state.timestamp.batch = stream.state.timestamp.batch_in_epoch = number
    call.begin_step(stream, number)
    yield
    call.end_step(stream)


def short_run(profiler, steps=6):
    import torch

    with recording(profiler) as call:
        stream = open_pass(call)
        for number in range(steps):
            with step(call, stream, number), profiler.marker("forward"):
                torch.ones(2).exp()
