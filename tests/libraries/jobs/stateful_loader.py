"""Two epochs behind torchdata's loader. Arguments: the start method, and optionally a folder for `attach`."""

import sys
import time

import torch
from torchdata.stateful_dataloader import StatefulDataLoader


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        time.sleep(0.04)  # the slow line
        return torch.randn(16)


def train(model, optimizer, batches):
    for _ in range(2):
        for x in batches():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = StatefulDataLoader(
        Files(), batch_size=4, num_workers=2, persistent_workers=True, multiprocessing_context=sys.argv[1]
    )
    if len(sys.argv) == 2:
        train(model, optimizer, lambda: loader)
    else:
        from composer_loopprof import Profiler

        with Profiler(folder=sys.argv[2]) as profiler, profiler.attach(model, optimizer=optimizer):
            train(model, optimizer, lambda: profiler.iterate(loader))
