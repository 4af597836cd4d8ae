"""Healthy training on a GPU: ResNet-50 and GPT-2, their data, and a loop for each host."""

import io
from contextlib import nullcontext

import numpy as np
import torch
import torchvision
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from .synthetic import CUDA

STEPS, IMAGES, SIDE, CLASSES = 80, 128, 224, 1_000
SEQUENCES, LENGTH, VOCABULARY = 16, 512, 50_304


def resnet():
    with CUDA:
        return torchvision.models.resnet50().to(memory_format=torch.channels_last)


def gpt2(**changes):
    """Gives GPT-2 with torch's own GELU. Its default is written out in eight operators."""
    settings = {"vocab_size": VOCABULARY, "activation_function": "gelu_pytorch_tanh", "use_cache": False}
    with CUDA:
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings | changes))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def image_batches(steps=STEPS, size=IMAGES):
    """Gives batches as a loader that keeps up would: pinned bytes, with the channels last."""
    images = torch.randint(256, (size, SIDE, SIDE, 3), dtype=torch.uint8)
    return [(images.pin_memory(), torch.randint(CLASSES, (size,)).pin_memory())] * steps


def token_batches(steps=STEPS, sequences=SEQUENCES, length=LENGTH):
    return [torch.randint(VOCABULARY, (sequences, length)).pin_memory()] * steps


def photo(side):
    noise = np.random.default_rng(0).integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((side, side)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


class Photos(Dataset):
    """JPEG files in memory. `load(file)` gives an image of SIDE by SIDE pixels."""

    def __init__(self, steps, side, load):
        self.length, self.file, self.load = steps * IMAGES, photo(side), load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.array(self.load(io.BytesIO(self.file))), index % CLASSES


def photos(load, steps=STEPS, side=SIDE, workers=8):
    return DataLoader(Photos(steps, side, load), IMAGES, num_workers=workers, pin_memory=True)


def image_loss(model, batch):
    images, labels = (part.to(CUDA, non_blocking=True) for part in batch)
    return cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)


def text_loss(model, batch):
    tokens = batch.to(CUDA, non_blocking=True)
    return model(tokens, labels=tokens).loss


def fit_plain(
    profiler, model, batches, loss_of, before_update=None, after_step=None, is_mixed=True, optimizer=None
):
    """Trains in a loop that never waits for the GPU of its own accord. `profiler` may be None."""
    optimizer = optimizer or adamw(model)
    with (
        profiler.attach(model, optimizer=optimizer) if profiler else nullcontext(),
        profiler or nullcontext(),
    ):
        for number, batch in enumerate(profiler.iterate(batches) if profiler else batches):
            with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
                loss = loss_of(model, batch)
            loss.backward()
            if before_update:
                before_update()
            optimizer.step()
            optimizer.zero_grad()
            if after_step:
                after_step(number, loss)
        torch.cuda.synchronize()


def composer_trainer(model, batches, **options):
    """Gives a Trainer of GPT-2."""
    from composer import Trainer
    from composer.models import ComposerModel

    class LanguageModel(ComposerModel):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return self.model(batch, labels=batch)

        def loss(self, outputs, batch):
            return outputs.loss

    return Trainer(
        model=LanguageModel(),
        optimizers=adamw(model),
        train_dataloader=batches,
        device_train_microbatch_size=len(batches[0]),
        max_duration="1ep",
        device="gpu",
        precision="amp_bf16",
        progress_bar=False,
        **options,
    )


def fit_transformers(profiler, model, samples):
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "output", num_train_epochs=1, per_device_train_batch_size=SEQUENCES, bf16=True, **quiet
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    profiler.attach(trainer)
    trainer.train()


def fit_lightning(profiler, model, batches, loss_of):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return adamw(self)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    # Left to itself, Lightning starts MPI wherever mpi4py is installed.
    alone = LightningEnvironment()
    trainer = lightning.Trainer(max_epochs=1, devices=1, precision="bf16-mixed", plugins=alone, **quiet)
    profiler.attach(trainer)
    trainer.fit(Module(), DataLoader(batches, batch_size=None))
