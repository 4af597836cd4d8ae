import copy
import io
import pickle

import torch
from parts import LOGGING, loader, model_and_optimizer, show, spend, update
from tqdm import tqdm

model, optimizer = model_and_optimizer()
train, validation, criterion = loader(6), loader(3), torch.nn.MSELoss()
print(next(iter(train)).shape)
for epoch in range(2):
    model.train()
    for index, x in enumerate(tqdm(train, disable=True)):
        update(optimizer, criterion(model(x), x))
        spend(LOGGING)
        print(epoch, index)
    model.eval()
    with torch.no_grad():
        print(sum(model(x).sum().item() for x in validation))
    torch.save(model, io.BytesIO())
print(len(pickle.dumps(model)), len(pickle.dumps(optimizer)), sorted(vars(copy.deepcopy(model))))
show(model)
