import torch
from parts import loader, model_and_optimizer, show, update


def one_ahead(batches):
    batches = iter(batches)
    ready = next(batches)
    for following in batches:
        yield ready
        ready = following
    yield ready


model, optimizer = model_and_optimizer()
for _ in range(2):
    model.train()
    for x in one_ahead(loader(6)):
        update(optimizer, model(x).sum())
    model.eval()
    for x in one_ahead(loader(3)):
        with torch.no_grad():
            model(x)
show(model)
