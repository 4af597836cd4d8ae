"""Tiny jobs on the real trainers. Each takes a profiler or None, and calls `step_ended(model)` as it goes."""

import os

import torch
import torch.distributed as dist
from torch import nn

from .plan import BATCHES, EPOCHS

BATCH_SIZE = 2


class Model(nn.Module):
    """With dropout, the weights also show whether anything has drawn from the job's random numbers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def samples():
    return [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(BATCHES * BATCH_SIZE)]


def loader():
    return torch.utils.data.DataLoader(samples(), BATCH_SIZE, shuffle=True)


def composer(profiler, step_ended):
    from composer import Callback, Trainer
    from composer.models import ComposerModel

    class Wrapped(ComposerModel):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def forward(self, batch):
            return self.model(**batch)

        def loss(self, outputs, batch):
            return outputs["loss"]

    class Progress(Callback):
        def fit_start(self, state, logger):
            step_ended(state.model)

        batch_end = fit_start

    model = Wrapped()
    Trainer(
        model=model,
        train_dataloader=loader(),
        optimizers=torch.optim.SGD(model.parameters(), lr=0.05),
        max_duration=f"{EPOCHS}ep",
        callbacks=[Progress()],
        profiler=profiler,
        progress_bar=False,
        run_name="soak",
        seed=0,
        device="cpu",
    ).fit()


def transformers(profiler, step_ended, workers=2):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Progress(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **others):
            step_ended(model)

        on_step_end = on_train_begin

    arguments = TrainingArguments(
        "checkpoints",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_num_workers=workers,
        dataloader_persistent_workers=True,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(Model(), arguments, train_dataset=samples(), callbacks=[Progress()])
    if profiler:
        profiler.attach(trainer)
    trainer.train()


def stock_transformers(profiler, step_ended):
    """Its workers are forked just when `cyclic_schedule()` starts the helper process."""
    transformers(profiler, step_ended, workers=4)


def plain(profiler, step_ended, wrap=lambda model: model):
    model, batches = wrap(Model()), loader()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def train(iterate):
        for _ in range(EPOCHS):
            for batch in iterate(batches):
                model(**batch)["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                step_ended(model)

    step_ended(model)
    if profiler is None:
        train(iter)
        return
    profiler.attach(model)
    profiler.attach(optimizer)
    with profiler:
        train(profiler.iterate)


def two_ranks(profiler, step_ended):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
    try:
        plain(profiler, step_ended, nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()


BY_NAME = {
    "composer": composer,
    "transformers": transformers,
    "stock transformers": stock_transformers,
    "plain": plain,
    "two ranks": two_ranks,
}
