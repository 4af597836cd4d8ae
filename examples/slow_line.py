"""The job of docs/slow-line.md: a plain loop with one slow line in its dataset, and one in its logging."""

import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from composer_loopprof import Profiler


class Clips(Dataset):
    """Made-up recordings. Their labels are in a table with a row for each file name."""

    def __init__(self, has_index):
        self.names = [f"clip-{number:06d}.wav" for number in range(400_000)]
        self.rows = {name: row for row, name in enumerate(self.names)} if has_index else None
        self.chosen = self.names[::100]

    def __len__(self):
        return len(self.chosen)

    def __getitem__(self, index):
        name = self.chosen[index]
        if self.rows:
            return self.load(self.rows[name])
        return self.load(self.names.index(name))

    def load(self, row):
        return torch.randn(32, 256), row % 7


def log_weights(model, history):
    weights = torch.cat([part.detach().flatten() for part in model.parameters()])
    history.append(np.percentile(weights.numpy(), [1, 50, 99]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--index", action="store_true", help="look names up in a dict")
    parser.add_argument("--log-every", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # leaves a core for the worker, even on a small machine

    model = nn.Sequential(
        nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64), nn.Flatten(), nn.Linear(2048, 7)
    )
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.01), []
    loader = DataLoader(Clips(arguments.index), batch_size=16, shuffle=True, num_workers=1)

    profiler = Profiler(folder=arguments.folder)
    with profiler, profiler.attach(model, optimizer=optimizer):
        for step, (clips, labels) in enumerate(profiler.iterate(loader)):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(clips), labels)
            loss.backward()
            optimizer.step()
            if step % arguments.log_every == 0:
                log_weights(model, history)


if __name__ == "__main__":
    main()
