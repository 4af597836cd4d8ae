"""The Composer jobs that the benchmarks time."""

import contextlib
import gc
import io
import logging
import tempfile
import warnings

import torch
from composer import Callback, Trainer
from composer.models import ComposerModel

from composer_loopprof.demo import SmallLanguageModel

from .turns import line_up, own_time

warnings.simplefilter("ignore")
logging.getLogger("composer").setLevel(logging.ERROR)
torch.set_num_threads(1)

DEVICE = "gpu" if torch.cuda.is_available() else "cpu"


class TinyModel(ComposerModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        return self.layer(batch[0])

    def loss(self, outputs, batch):
        return outputs.square().mean()


def six_callbacks():
    hooks = {"batch_end": lambda self, state, logger: None}
    return [type(f"Callback{number}", (Callback,), hooks)() for number in range(6)]


def tiny_job(steps):
    batches = [(torch.ones(2, 4), torch.ones(2))] * steps
    return {"model": TinyModel(), "train_dataloader": batches, "callbacks": six_callbacks()}


def transformer_job(steps):
    tokens = torch.randint(256, (8, 64), generator=torch.Generator().manual_seed(0))
    batches = [{"input_ids": tokens, "labels": tokens}] * steps
    return {"model": SmallLanguageModel(layers=4), "train_dataloader": batches, "callbacks": six_callbacks()}


class StepEnds(Callback):
    def __init__(self):
        self.times = []

    def epoch_start(self, state, logger):
        self.times.append(own_time())

    batch_end = epoch_start


def no_profiler(folder):
    return None


def fit(job, make_profiler, *callbacks, before=line_up):
    """Trains for one epoch. `make_profiler` gets a scratch folder. Returns the seconds that `fit()` took."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        trainer = Trainer(
            **{**job, "callbacks": [*job["callbacks"], *callbacks]},
            optimizers=torch.optim.AdamW(job["model"].parameters()),
            profiler=make_profiler(folder),
            max_duration="1ep",
            device_train_microbatch_size=8,
            progress_bar=False,
            device=DEVICE,
        )
        before()
        began = own_time()
        trainer.fit()
        seconds = own_time() - began
        trainer.close()
    return seconds


def warm_up(job, make_profiler, *callbacks):
    """Pays for what a process does only once, such as imports and torch.profiler's first start."""
    fit(job, make_profiler, *callbacks, before=gc.collect)


def step_seconds(job, make_profiler, *callbacks):
    """Each step's length, from the end of the one before."""
    ends = StepEnds()
    fit(job, make_profiler, *callbacks, ends)
    return [later - earlier for earlier, later in zip(ends.times, ends.times[1:], strict=False)]
