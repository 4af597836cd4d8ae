import sys

from parts import LOGGING, loader, model_and_optimizer, show, spend, update


def forever(batches):
    while True:
        yield from batches


model, optimizer = model_and_optimizer()
batches = forever(loader(5))
for _ in range(12):
    update(optimizer, model(next(batches)).sum())
spend(LOGGING)
show(model)
sys.exit(3)
