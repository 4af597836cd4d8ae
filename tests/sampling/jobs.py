"""Slow code for the tests to find. A comment such as `# line: sort` names a line.

Under the fixture `planted` it takes planted time, and otherwise real time.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from composer_loopprof import Profiler

from .planted import PlantedSampler, Slow

VALUES = np.random.default_rng(0).random(100_000)


def line(name, file=__file__):
    lines = Path(file).read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(f"# line: {name}"))


def hot_lines(report, **wanted):
    return [row for row in report["streams"]["train"]["hot_lines"] if wanted.items() <= row.items()]


def compute(seconds):
    end = time.perf_counter() + seconds
    real = iter(lambda: time.perf_counter() < end, False)
    for values in [Slow(seconds)] if PlantedSampler.clock else (VALUES for _ in real):
        np.sort(values)  # line: compute


def wait(seconds):
    time.sleep(Slow(seconds, is_waiting=True) if PlantedSampler.clock else seconds)  # line: wait


class Rows(Dataset):
    def __init__(self, work, seconds, length=20):
        self.work, self.seconds, self.length = work, seconds, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.work(self.seconds)
        return torch.ones(4)


def train(profiler, batches, body=lambda step: None, model=None, epochs=1, between=lambda: None):
    """Runs a plain loop, and gives its report."""
    model = model or torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with profiler, profiler.attach(model, optimizer=optimizer):
        for _ in range(epochs):
            for step, batch in enumerate(profiler.iterate(batches)):
                model(batch).sum().backward()
                optimizer.step()
                body(step)
            between()
    return profiler.summary().to_dict()


if __name__ == "__main__":
    for method, is_persistent in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        loader = DataLoader(
            Rows(compute, 0.03),
            num_workers=1,
            multiprocessing_context=method,
            persistent_workers=is_persistent == "persistent",
        )
        train(Profiler(folder=method, trace_streams=[], quiet=True), loader)
