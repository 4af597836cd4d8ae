import queue
import threading

import torch
from parts import DATA, model_and_optimizer, show, spend, update
from torch.utils.data import DataLoader


class SlowQueue(queue.Queue):
    def _get(self):
        spend(DATA)
        return super()._get()


def in_background(batches):
    ready = SlowQueue()
    reader = threading.Thread(target=lambda: list(map(ready.put, batches)))
    reader.start()
    reader.join()
    return (ready.get() for _ in range(len(batches)))


model, optimizer = model_and_optimizer()
for _ in range(2):
    for x in in_background(DataLoader(torch.randn(12, 4), batch_size=2)):
        update(optimizer, model(x).sum())
show(model)
