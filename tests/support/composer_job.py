"""A tiny real Composer job. `on(place)` is called in each part of it, so a test can plant things there."""

import torch
from composer import Callback, Trainer
from composer.models import ComposerModel
from torch.utils.data import DataLoader, Dataset, IterableDataset


def nothing(place):
    pass


class Samples(Dataset):
    """Each sample carries its index in its first feature."""

    def __init__(self, length, on=nothing, place="data"):
        self.length, self.on, self.place = length, on, place

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.on(self.place)
        return torch.tensor([float(index), 1.0, 0.5, -1.0]), torch.tensor([index % 2.0])


class Unsized(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def loader(batches, on=nothing, place="data", sized=True, **options):
    samples = Samples(batches, on, place)
    return DataLoader(samples if sized else Unsized(samples), batch_size=1, **options)


class Model(ComposerModel):
    def __init__(self, on=nothing):
        super().__init__()
        self.on = on
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def forward(self, batch):
        self.on("forward")
        outputs = self.net(batch[0].tanh())
        if outputs.requires_grad:
            outputs.register_hook(self.in_backward)
        return outputs

    def in_backward(self, gradient):
        self.on("backward")

    def loss(self, outputs, batch):
        self.on("loss")
        return torch.nn.functional.mse_loss(outputs, batch[1])

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train=False):
        from torchmetrics import MeanSquaredError

        return {"MeanSquaredError": MeanSquaredError()}

    def update_metric(self, batch, outputs, metric):
        self.on("metrics")
        metric.update(outputs, batch[1])


class Optimizer(torch.optim.SGD):
    on = staticmethod(nothing)

    def step(self, closure=None):
        loss = super().step(closure)
        self.on("optimizer")
        return loss


class At(Callback):
    """Calls `action(state)` on one event."""

    def __init__(self, event, action):
        setattr(self, event, lambda state, logger: action(state))


def trainer(profiler, batches=6, on=nothing, **arguments):
    torch.manual_seed(0)
    model = arguments.pop("model", None) or Model(on)
    optimizer = Optimizer(model.parameters(), lr=0.01, momentum=0.9)
    optimizer.on = on
    defaults = {
        "train_dataloader": loader(batches, on),
        "max_duration": "1ep",
        "run_name": "run",
        "progress_bar": False,
        "device": "cpu",
        "seed": 0,
    }
    return Trainer(model=model, optimizers=optimizer, profiler=profiler, **{**defaults, **arguments})
