"""Driving the core directly, as an adapter does."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from composer_loopprof.record.job_info import JobInfo
from composer_loopprof.record.passes import Timestamp


@contextmanager
def recorded(profiler, **job_info):
    with ExitStack() as stack:
        yield profiler._recorder.record(stack, JobInfo("test", "run", **job_info))


def open_pass(recording, name="train", epoch=0):
    return recording.open_pass(name, epoch, SimpleNamespace(timestamp=Timestamp(), dataloader_len=None), {})


@contextmanager
def step(recording, stream, number):
    stream.state.timestamp.batch = stream.state.timestamp.batch_in_epoch = number
    recording.begin_step(stream, number)
    yield
    recording.end_step(stream)


def short_run(profiler, steps=6):
    import torch

    with recorded(profiler) as recording:
        stream = open_pass(recording)
        for number in range(steps):
            with step(recording, stream, number), profiler.marker("forward"):
                torch.ones(2).exp()
