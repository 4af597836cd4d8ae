"""A recurrent cell over 150 positions, for 60 s, as under `loopprof run` with no options.

Each step has thousands of tiny operators, so no job pays more for a trace.
"""

import sys
import tempfile
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from composer_loopprof import Profiler
from composer_loopprof.auto.loops import LoopWatcher

from .measure import Estimate, show
from .turns import line_up, own_time, ratio

torch.set_num_threads(1)

SECONDS = 60
STEPS_IN_EPOCH = 8


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 16), nn.Linear(16, 1)

    def forward(self, x):
        state = None
        for _ in range(150):
            state = self.cell(x, state)
        return self.head(state)


def train(epochs, is_profiled=False):
    """Returns the seconds from the first step until the profiler's files are complete."""
    model = Recurrent()
    data = TensorDataset(torch.randn(8 * STEPS_IN_EPOCH, 4), torch.randn(8 * STEPS_IN_EPOCH, 1))
    with tempfile.TemporaryDirectory() as folder:
        watcher = LoopWatcher(partial(Profiler, folder=folder), lambda: None, lambda: None)
        if is_profiled:
            watcher.start()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        line_up()
        began = own_time()
        for _ in range(epochs):
            for inputs, targets in DataLoader(data, batch_size=8):
                optimizer.zero_grad()
                (model(inputs) - targets).square().mean().backward()
                optimizer.step()
        watcher.stop()
        return own_time() - began


def main(rounds=3):
    epochs = round(SECONDS * 20 / train(20))
    bare = partial(train, epochs)
    added = Estimate.of([ratio(partial(bare, is_profiled=True), bare) - 1 for _ in range(rounds)])
    measure = f"added to {epochs * STEPS_IN_EPOCH:,} steps of a recurrent model, with no schedule given"
    show([(measure, f"{added:+.1%}", "+2%", added.at_most(0.02))])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
