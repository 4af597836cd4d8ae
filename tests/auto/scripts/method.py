import torch
from parts import FORWARD, Net, Slow, loader, model_and_optimizer, show, spend, update


class Autoencoder(Net):
    def loss(self, x):
        code = Slow.apply(self.first(x))
        spend(FORWARD)
        return self.last(code).sum()

    def fit(self, batches, optimizer):
        for x in batches:
            update(optimizer, self.loss(x))


model, optimizer = model_and_optimizer(Autoencoder)
for _ in range(4):
    model.fit(loader(6), optimizer)
model.eval()
with torch.no_grad():
    for x in torch.randn(30, 2, 4):
        model.loss(x)
show(model)
