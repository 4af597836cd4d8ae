import sys

import torch
from parts import loader, model_and_optimizer, show, spend, update


class Noisy(torch.optim.Optimizer):
    """Like the wrappers of Opacus and timm, it skips Optimizer's constructor."""

    def __init__(self, inner):
        self.inner = inner
        vars(self).update(vars(inner))

    def zero_grad(self):
        if "hooked" in sys.argv:
            self._patch_step_function()  # as Optimizer's own `zero_grad` does, at its first call
        self.inner.zero_grad()

    def step(self):
        spend(500)
        self.inner.step()
        spend(500)


model, optimizer = model_and_optimizer()
optimizer = Noisy(optimizer)
for x in loader(12):
    update(optimizer, model(x).sum())
show(model)
