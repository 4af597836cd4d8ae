"""Real training jobs for a GPU, each with one known bottleneck. They also run on the tests' simulated GPU."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CUDA = torch.device("cuda", 0)
VOCABULARY = 100
_SMALL_WIDTH = 4


@dataclass(frozen=True)
class Card:
    """How large the jobs are. The default gives steps of about 20 ms on a recent data-centre GPU."""

    width: int = 4_096
    tokens: int = 8_192
    steps: int = 60
    # A trainer checks for itself that there is a GPU, so beside a simulated one it is told to use the CPU.
    is_real: bool = True


@dataclass(frozen=True)
class Job:
    large_layers: int = 8
    small_layers: int = 0
    reads_a_value: bool = False  # between the two kinds of layer
    pageable_bytes: int = 0
    bad_token_at: int | None = None
    pins_batches: bool = True
    evaluation_workers: int = 0


COMPUTE_BOUND = Job()
LAUNCH_BOUND = Job(large_layers=0, small_layers=100)
# The GPU must have more work than even a slow host, or the launches cost more than the wait does.
STRAY_SYNC = Job(large_layers=16, small_layers=100, reads_a_value=True)
PAGEABLE_COPIES = Job(pageable_bytes=2**28)


def _layers(count, width):
    return nn.Sequential(*(part for _ in range(count) for part in (nn.Linear(width, width), nn.ReLU())))


class Model(nn.Module):
    def __init__(self, job, card):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, card.width if job.large_layers else _SMALL_WIDTH)
        self.large, self.small = (
            _layers(job.large_layers, card.width),
            _layers(job.small_layers, _SMALL_WIDTH),
        )
        self.reads_a_value = job.reads_a_value

    def forward(self, labels):
        hidden = self.large(self.embedding(labels.flatten()))
        if self.reads_a_value:
            hidden.mean().item()
        return {"loss": hidden.mean() + self.small(hidden[:_SMALL_WIDTH, :_SMALL_WIDTH]).mean()}


class Tokens(Dataset):
    """Each sample is a whole batch."""

    def __init__(self, job, card, length=None):
        self.job, self.tokens, self.length = job, card.tokens, length or card.steps

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 0 and torch.utils.data.get_worker_info():
            gc.collect()  # a worker aborts if it frees one of its parent's CUDA objects
        return {"labels": torch.full((self.tokens,), VOCABULARY if index == self.job.bad_token_at else 1)}


def _set_up(job, card):
    torch.set_float32_matmul_precision("high")
    model = Model(job, card)
    return model, torch.optim.SGD(model.parameters(), lr=1e-6)


def plain(job, card, profiler, on_step=lambda number: None):
    """Trains in a loop that never waits for the GPU of its own accord. `profiler` may be None."""
    model, optimizer = _set_up(job, card)
    data = Tokens(job, card)
    batches = [data[index]["labels"] for index in range(card.steps)]
    if job.pins_batches:
        batches = [batch.pin_memory() for batch in batches]
    pageable = torch.empty(job.pageable_bytes, dtype=torch.uint8)
    with profiler.attach(model, optimizer=optimizer) if profiler else nullcontext():
        with profiler or nullcontext():
            model.to(CUDA)
            for number, batch in enumerate(profiler.iterate(batches) if profiler else batches):
                on_step(number)
                if job.pageable_bytes:
                    pageable.to(CUDA)
                optimizer.zero_grad()
                model(batch.to(CUDA, non_blocking=True))["loss"].backward()
                optimizer.step()
            torch.cuda.synchronize()
        if job.evaluation_workers:
            loader = DataLoader(Tokens(job, card, 4), num_workers=job.evaluation_workers)
            with torch.no_grad():
                for batch in profiler.iterate(loader, "eval"):
                    model(batch["labels"].to(CUDA))["loss"].item()


def composer(job, card, profiler):
    from composer import Trainer
    from composer.models import ComposerModel

    model, optimizer = _set_up(job, card)

    class Wrapped(ComposerModel):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return self.model(**batch)

        def loss(self, outputs, batch):
            return outputs["loss"]

    trainer = Trainer(
        model=Wrapped(),
        optimizers=optimizer,
        train_dataloader=DataLoader(Tokens(job, card), pin_memory=card.is_real),
        max_duration="1ep",
        device="gpu" if card.is_real else "cpu",
        precision="fp32",
        progress_bar=False,
        profiler=profiler,
    )
    trainer.fit()
    trainer.close()


def transformers(job, card, profiler):
    from transformers import Trainer, TrainingArguments

    model, optimizer = _set_up(job, card)
    arguments = TrainingArguments(
        "out",
        num_train_epochs=1,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=not card.is_real,
    )
    trainer = Trainer(model, arguments, train_dataset=Tokens(job, card), optimizers=(optimizer, None))
    with profiler.attach(trainer):
        trainer.train()
        if job.evaluation_workers:
            trainer.args.dataloader_num_workers = job.evaluation_workers
            trainer.evaluate(Tokens(job, card, 4))
