"""What the training scripts share. Like them, it never mentions the profiler.

`spend` stands for slow work. The tests put a planted clock behind it.
"""

import hashlib
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

DATA, FORWARD, BACKWARD, UPDATE, LOGGING = 100, 200, 300, 400, 500
spend = getattr(time, "spend", lambda seconds: None)
torch.set_num_threads(1)
torch.manual_seed(0)


class Rows(Dataset):
    def __init__(self, count):
        self.rows = torch.randn(count, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        spend(DATA / 2)
        return self.rows[index]


def loader(batches):
    return DataLoader(Rows(2 * batches), batch_size=2, shuffle=True)


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        spend(FORWARD)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        spend(BACKWARD)
        return gradient


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))

    def forward(self, x):
        return self.last(Slow.apply(self.first(x)))


class Descent(torch.optim.SGD):
    def step(self, closure=None):
        spend(UPDATE)
        return super().step(closure)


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


def model_and_optimizer(kind=Net):
    model = kind()
    return model, Descent(model.parameters(), lr=0.01)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def show(model):
    """Prints what must not depend on a profiler: the weights, and the next random number."""
    weights = [getattr(part, "to_local", part.detach)().tolist() for part in model.parameters()]
    print(hashlib.sha256(repr(weights).encode()).hexdigest(), torch.rand(1).item())
