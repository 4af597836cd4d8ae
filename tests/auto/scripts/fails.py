import torch
from parts import loader, model_and_optimizer, update

model, optimizer = model_and_optimizer()
for x in loader(12):
    update(optimizer, model(x).sum())
torch.ones(1).backward()
