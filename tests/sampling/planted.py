"""A sampler with no thread, on a clock that only the job moves. The stacks that it records are real."""

from itertools import dropwhile
from typing import ClassVar

import numpy as np
from torch.utils.data import DataLoader, dataloader

from composer_loopprof.record.sampling import workers
from composer_loopprof.record.sampling.thread import SamplingThread

INTERVAL_S = 0.001


class Clock:
    """Each reading takes a nanosecond, so that no span is empty."""

    now_ns = 0

    def __call__(self):
        self.now_ns += 1
        return self.now_ns

    def advance(self, seconds):
        self.now_ns += round(seconds * 1e9)

    def monotonic(self):
        return self() / 1e9


class PlantedSampler(SamplingThread):
    clock = None
    running: ClassVar = []  # the loop's, and then a worker's
    unsampled_s = 0.0

    def start(self):
        self.running.append(self)

    def stop(self, limit_s=0):
        self.running.remove(self)

    def spend(self, seconds, is_waiting):
        count, self.unsampled_s = divmod(self.unsampled_s + seconds + 1e-12, INTERVAL_S)
        for _ in range(int(count)):
            sample = self._sample_at(due=0, switch_us=0)
            sample.frames[:] = dropwhile(lambda frame: frame[0].co_filename == __file__, sample.frames[1:])
            sample.seconds, sample.is_waiting = INTERVAL_S, is_waiting
            self._afterwards(sample)


def spend(seconds, is_waiting=False):
    """Lets time pass at the caller's line. A worker's time passes beside the loop's, and moves no clock."""
    if PlantedSampler.running:
        PlantedSampler.running[-1].spend(seconds, is_waiting)
    if len(PlantedSampler.running) < 2:
        PlantedSampler.clock.advance(seconds)


def pause(stage, details):
    """Makes each garbage collection slow, as an entry of `gc.callbacks`."""
    spend(0.05 * (stage == "stop"))


class Slow:
    """An argument that stands for 0, and takes time inside the function that reads it."""

    def __init__(self, seconds, is_waiting=False):
        self.seconds, self.is_waiting = seconds, is_waiting

    def __index__(self):
        seconds, self.seconds = self.seconds, 0
        spend(seconds, self.is_waiting)
        return 0

    def __array__(self, *_, **__):
        return np.array([self.__index__()])


def with_a_worker(rows, work, work_s, wait_s, monkeypatch):
    """Returns a loader whose worker runs `work(work_s)` for each batch, and keeps the loop waiting."""
    fetch = dataloader._MultiProcessingDataLoaderIter._try_get_data

    def wait_for_the_worker(*args):
        workers._SampledLoop(work, workers.workers._sockets[1], 0)(work_s)
        spend(wait_s, is_waiting=True)
        return fetch(*args)

    monkeypatch.setattr(dataloader._MultiProcessingDataLoaderIter, "_try_get_data", wait_for_the_worker)
    return DataLoader(rows, num_workers=1)
