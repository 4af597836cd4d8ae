"""A tiny plain loop, for tests of the core that need no trainer."""

import torch

from composer_loopprof import load


def fit(profiler, batches=9, epochs=1, at=None, each=None):
    """`at` maps a step's number to what is done in that step, and `each(number)` is done in every step."""
    torch.manual_seed(0)
    model, number = torch.nn.Linear(4, 1), 0
    with profiler:
        for _ in range(epochs):
            for batch in profiler.iterate([torch.ones(2, 4)] * batches):
                if at and number in at:
                    at[number]()
                with profiler.marker("forward"):
                    loss = model(batch.tanh()).sum()
                loss.backward()
                if each:
                    each(number)
                number += 1
    assert number == batches * epochs
    return profiler


def report(folder="run"):
    return load(folder).to_dict()


def steps(folder="run"):
    return report(folder)["streams"]["train"]["steps"]
