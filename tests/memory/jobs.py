"""Real jobs on the CPU that run out of memory. Each needs a process of its own."""

import resource
from contextlib import nullcontext

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

from composer_loopprof import Profiler

ROOM, WIDTH, STEPS = 300 * 10**6, 1_000_000, 60


class Net(nn.Module):
    """Each sample takes 4 MB in each layer, and there are hardly any weights."""

    def __init__(self, mistake):
        super().__init__()
        self.mistake, self.calls, self.kept = mistake, 0, []
        self.first, self.act = nn.Linear(1, 1), nn.Tanh()

    def forward(self, x, labels=None):
        self.calls += 1
        if self.calls == 1:  # from here, so that the trainer's imports and threads take none of it
            cap = psutil.Process().memory_info().vms + ROOM
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        wide = self.act(self.first(x).expand(-1, WIDTH))  # asks
        if self.mistake == "growing":
            self.kept.append(wide.detach())  # keeps
        loss = wide.sum() / WIDTH
        return loss if labels is None else {"loss": loss}


def plain(model, size, profiler):
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.01), [torch.ones(size, 1)] * steps_of(model)
    if profiler:
        profiler.attach(model, optimizer=optimizer)
    with profiler or nullcontext():
        for batch in profiler.iterate(batches) if profiler else batches:
            try:
                model(batch).backward()
            except RuntimeError:
                if model.mistake != "caught":
                    raise
                model(batch[:2]).backward()
            optimizer.step()


def composer(model, size, profiler):
    from composer import Trainer
    from composer.models import ComposerModel
    from composer.utils import disable_env_report

    class Wrapped(ComposerModel):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, batch):
            try:
                return self.net(batch)
            except RuntimeError:
                if model.mistake != "caught":
                    raise
                return self.net(batch[:2])

        def loss(self, outputs, batch):
            return outputs

    trainer = Trainer(
        model=Wrapped(),
        optimizers=torch.optim.SGD(model.parameters(), 0.01),
        train_dataloader=DataLoader(torch.ones(size * steps_of(model), 1), size),
        max_duration="1ep",
        progress_bar=False,
    )
    disable_env_report()  # it takes seconds
    if profiler:
        profiler.attach(trainer)
    trainer.fit()


def transformers(model, size, profiler):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        disable_tqdm=True,
        max_steps=steps_of(model),
        per_device_train_batch_size=size,
        auto_find_batch_size=model.mistake == "caught",
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=[{"x": torch.ones(1), "labels": 0}] * 1_000)
    if profiler:
        profiler.attach(trainer)
    trainer.train()


def steps_of(model):
    return STEPS if model.mistake == "growing" else 3


def run(trainer, mistake, size, folder="run"):
    """With no folder, it runs the twin that has no profiler."""
    globals()[trainer](Net(mistake), int(size), folder and Profiler(folder=folder, trace_streams=[]))
