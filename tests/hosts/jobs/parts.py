import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

BATCHES, EVAL_BATCHES = 6, 2


def nothing(place):
    pass


class Planted:
    """Keeps `on` out of pickles."""

    def __init__(self, on=nothing):
        self.on = on

    def __call__(self, place):
        self.on(place)

    def __reduce__(self):
        return Planted, ()


class Pairs(Dataset):
    def __init__(self, length=BATCHES, on=nothing, place="data"):
        self.rows = torch.linspace(-1, 1, 4 * length).view(length, 4)
        self.on, self.place = Planted(on), place

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        self.on(self.place)
        return row, row[:1] ** 2


class Endless(IterableDataset):
    """To the loader it is: it does not tell its length."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


def loader(length=BATCHES, on=nothing, place="data", sized=True):
    pairs = Pairs(length, on, place)
    return DataLoader(pairs if sized else Endless(pairs))


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, on):
        context.on = on
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        context.on("backward")
        return gradient, None


class Net(torch.nn.Module):
    def __init__(self, on=nothing):
        super().__init__()
        torch.manual_seed(0)
        self.on = Planted(on)
        self.first, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)

    def forward(self, inputs):
        self.on("forward" if self.training else "eval forward")
        hidden = torch.nn.functional.dropout(self.first(inputs), 0.3, self.training)
        return self.last(_InBackward.apply(hidden, self.on))


class Descent(torch.optim.SGD):
    def __init__(self, parameters, on=nothing):
        super().__init__(parameters, lr=0.05, momentum=0.9)
        self.on = on

    def step(self, closure=None):
        loss = super().step(closure)
        self.on("optimizer")
        return loss


def update(model, optimizer, batch):
    model.train()
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.step()


@torch.no_grad()
def infer(model, batch):
    return model.eval()(batch[0])


class Job:
    """Trains for two epochs, and evaluates after each. Of two callbacks of one class, the second is slow."""

    eval_stream = "eval"
    slow_callback = None  # its name and event

    def attach(self, profiler):
        return [profiler.attach(self.host)]

    def touched(self):
        """The objects that an adapter might leave something on."""
        return [self.host, self.model]
