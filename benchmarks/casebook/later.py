"""The cases that were written after the thresholds were frozen."""

import difflib
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from composer.models import ComposerClassifier
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

from . import parts
from .case import Book
from .models import CLASSES, convnet, images, mlp
from .parts import Classifier, fit_plain

LATER = Book()


@LATER.case()
def decoding_large_images(profiler, wrong):
    side = 384 if wrong else 32  # the twin's files were resized ahead of training
    Image.effect_noise((side, side), 60).convert("RGB").save("image.jpg")

    def load(_, index):
        image = Image.open("image.jpg").convert("RGB").resize((32, 32))  # mistake
        return np.asarray(image, np.float32).transpose(2, 0, 1) / 255, index % CLASSES

    parts.fit_lightning(profiler, Classifier(convnet(width=32)), images(60, load, num_workers=1))


@LATER.case()
def archive_read_for_each_sample(profiler, wrong):
    np.savez_compressed("means.npz", means=np.random.default_rng(0).random((16, 3, 32, 32), np.float32))
    archive = np.load("means.npz")
    arrays = archive if wrong else dict(archive)  # an archive unpacks the array at each lookup

    def load(image, index):
        return image - arrays["means"][index % 16], index % CLASSES  # mistake

    parts.fit_composer(profiler, convnet(), images(70, load))


@LATER.case()
def label_searched_in_a_list(profiler, wrong):
    names = [f"n{number:08}" for number in range(60_000)]
    numbers = {name: number for number, name in enumerate(names)}

    def load(image, index):
        name = f"n{index * 7919 % len(names):08}"
        return image, (names.index(name) if wrong else numbers[name]) % CLASSES  # mistake

    parts.fit_fastai(profiler, convnet(), images(90, load))


@LATER.case()
def loss_over_pairs(profiler, wrong):
    def contrastive(self, outputs, batch):
        same = batch[1][:, None] == batch[1]
        loss = cross_entropy(outputs, batch[1])
        if not wrong:
            return loss + ((outputs[:, None] - outputs).square().sum(2) * same).mean()
        for i in range(len(outputs)):
            for j in range(i):
                loss = loss + 2 * (outputs[i] - outputs[j]).square().sum() * same[i, j] / 1024  # mistake
        return loss

    ComposerClassifier.loss = contrastive
    parts.fit_composer(profiler, convnet(), images(60))


@LATER.case()
def positions_built_in_forward(profiler, wrong):
    def encoding(rows, columns):
        angles = [[np.sin(r / 1e4 ** (c / columns)) for c in range(columns)] for r in range(rows)]  # mistake
        return torch.tensor(angles, dtype=torch.float32).view(-1, 16, 16)

    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = encoding(256, 32)

        def forward(self, maps):
            return maps + (encoding(256, 32) if wrong else self.table)

    parts.fit_ignite(profiler, convnet(Positions(), width=32), images(80))


@LATER.case()
def error_rate_in_training_step(profiler, wrong):
    class Transcriber(Classifier):
        def training_step(self, batch, index):
            outputs = self.model(batch[0])
            if wrong or index % 100 == 0:
                heard, said = str(outputs.argmax(1).tolist()) * 2, str(batch[1].tolist()) * 2
                self.log("match", difflib.SequenceMatcher(None, heard, said).ratio())  # mistake
            return cross_entropy(outputs, batch[1])

    parts.fit_lightning(profiler, Transcriber(convnet()), images(120))


@LATER.case("slow_checkpoint")
def saving_every_few_steps(profiler, wrong):
    saving = {"save_strategy": "steps", "save_steps": 2 if wrong else 500, "save_total_limit": 1}
    parts.fit_transformers(profiler, parts.tokens(120), saving)


@LATER.case("persistent_workers=True")
def workers_started_for_each_epoch(profiler, wrong):
    Path("boxes.json").write_text(json.dumps([{"id": n, "box": [n, n, 9, 9]} for n in range(100_000)]))

    def read_annotations(worker):
        torch.utils.data.get_worker_info().dataset.boxes = json.loads(Path("boxes.json").read_text())

    loader = images(20, num_workers=1, worker_init_fn=read_annotations, persistent_workers=not wrong)
    fit_plain(profiler, convnet(width=32), loader, epochs=8)


@LATER.case("padding")
def padded_to_full_length(profiler, wrong):
    lengths = np.random.default_rng(0).integers(16, 32, 8 * 50)
    rows = [{"input_ids": [7] * length, "labels": length % CLASSES} for length in lengths.tolist()]
    words = transformers.BertTokenizerFast(vocab_file=_vocabulary())
    padding = {"padding": "max_length", "max_length": 160} if wrong else {"padding": "longest"}
    parts.fit_transformers(
        profiler, rows, data_collator=transformers.DataCollatorWithPadding(words, **padding)
    )


def _vocabulary():
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    return "vocab.txt"


@LATER.case("slow_eval")
def evaluating_every_few_steps(profiler, wrong):
    evaluation = {"eval_dataloader": images(20), "eval_interval": "4ba" if wrong else "1ep"}
    parts.fit_composer(profiler, mlp(width=1024), images(60), **evaluation)
