import io
import itertools
import queue
import sys
import threading

import torch
from parts import DATA, LOGGING, Descent, Net, loader, model_and_optimizer, show, spend, update
from torch.utils.data import DataLoader


class SlowToSave:
    def __reduce__(self):
        spend(LOGGING)
        return int, ()


class SlowQueue(queue.Queue):
    def _get(self):
        spend(DATA)
        return super()._get()


def one_ahead(batches):
    for ready, _ in itertools.pairwise(itertools.chain(batches, [None])):
        yield ready


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    return thread


def set_up():
    print(sum(x.mean() for x in loader(5)))
    spend(LOGGING)
    model = Net()
    print(next(iter(loader(1))).shape)
    spend(LOGGING)
    optimizer = Descent(model.parameters(), lr=0.01)
    for x in loader(12):
        update(optimizer, model(x).sum())
    return model


def built_from_the_first_batch():
    model = None
    for x in loader(12):
        if model is None:
            model, optimizer = model_and_optimizer()
        update(optimizer, model(x).sum())
    return model


def other_queue():
    model, optimizer = model_and_optimizer()
    scores = SlowQueue()
    in_a_thread(lambda: (list(DataLoader(range(4))), list(map(scores.put, range(12))))).join()
    for x in loader(12):
        update(optimizer, model(x).sum() * scores.get())
    return model


def two_queues():
    """The loop makes the iterator, one thread reads it, and another passes its batches on."""
    model, optimizer = model_and_optimizer()
    for _ in range(2):
        read, ready, batches = queue.Queue(), SlowQueue(), iter(DataLoader(torch.ones(12, 4), batch_size=2))
        in_a_thread(lambda: list(map(read.put, itertools.chain(batches, [None])))).join()  # noqa: B023
        in_a_thread(lambda: [ready.put(read.get()) for _ in range(7)]).join()  # noqa: B023
        while (x := ready.get()) is not None:
            update(optimizer, model(x).sum())
    return model


def saves():
    model, optimizer = model_and_optimizer()
    for _ in range(2):
        for x in one_ahead(loader(6)):
            update(optimizer, model(x).sum())
        with torch.no_grad():
            for x in one_ahead(loader(3)) if sys.argv[2] == "ahead" else itertools.islice(loader(9), 3):
                model(x)
        torch.save(SlowToSave(), io.BytesIO())
    return model


show(globals()[sys.argv[1]]())
