"""The cases that the thresholds were tuned on."""

import copy
import gc
import itertools

import composer
import lightning
import numpy as np
import pandas as pd
import tokenizers
import torch
from matplotlib.figure import Figure
from scipy.ndimage import median_filter
from sklearn.metrics import classification_report
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from torchmetrics.classification import MulticlassAUROC

from . import parts
from .case import Book
from .models import CLASSES, convnet, images, mlp
from .parts import Classifier, fit_plain

FIRST = Book()


@FIRST.case()
def filter_in_worker(profiler, wrong):
    def load(image, index):
        if wrong:  # the twin's images were filtered ahead of training
            image = median_filter(image, size=(1, 5, 5))  # mistake
        return image, index % CLASSES

    fit_plain(profiler, convnet(), images(60, load, num_workers=1))


@FIRST.case()
def pandas_lookup(profiler, wrong):
    table = pd.DataFrame({"name": [f"img{i}" for i in range(15_000)], "label": np.arange(15_000) % CLASSES})
    labels = dict(zip(table.name, table.label, strict=True))

    def load(image, index):
        if wrong:
            return image, table[table.name == f"img{index}"].label.iloc[0]  # mistake
        return image, labels[f"img{index}"]

    fit_plain(profiler, convnet(), images(60, load, num_workers=1))


@FIRST.case()
def tensor_from_lists(profiler, wrong):
    def collate(batch):
        inputs, targets = zip(*batch, strict=True)
        if wrong:
            return torch.tensor(inputs), torch.tensor(targets)  # mistake
        return torch.from_numpy(np.stack(inputs)), torch.tensor(targets)

    fit_plain(profiler, convnet(), images(100, collate_fn=collate))


@FIRST.case()
def loop_in_module(profiler, wrong):
    class Gate(nn.Module):
        def forward(self, maps):
            if not wrong:
                return maps * maps.mean((2, 3), keepdim=True).sigmoid()
            gated = []
            for sample in maps:
                gated.append(torch.stack([one * one.mean().sigmoid() for one in sample]))  # mistake
            return torch.stack(gated)

    fit_plain(profiler, convnet(Gate()), images(50))


@FIRST.case()
def metric_in_each_step(profiler, wrong):
    steps = itertools.count(1)

    def log(outputs, targets, loss):
        if wrong or next(steps) % 100 == 0:
            print(classification_report(targets, outputs.argmax(1), zero_division=0))  # mistake

    fit_plain(profiler, convnet(), images(120), after_step=log)


@FIRST.case("anomaly detection")
def anomaly_detection(profiler, wrong):
    lightning_module = Classifier(mlp(width=128, depth=12))
    parts.fit_lightning(profiler, lightning_module, images(60), detect_anomaly=wrong)


@FIRST.case("set_num_threads")
def too_many_threads(profiler, wrong):
    torch.set_num_threads(16 * torch.multiprocessing.cpu_count() if wrong else 1)
    fit_plain(profiler, convnet(), images(100))


@FIRST.case()
def histograms_in_each_step(profiler, wrong):
    writer = SummaryWriter("logs")

    class Histograms(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if wrong or trainer.global_step % 100 == 0:
                for name, weights in module.named_parameters():
                    writer.add_histogram(name, weights, trainer.global_step)  # mistake

    parts.fit_lightning(profiler, Classifier(mlp()), images(70), callbacks=[Histograms()])


@FIRST.case()
def plot_every_few_steps(profiler, wrong):
    class LossCurve(composer.Callback):
        def __init__(self):
            self.losses = []

        def batch_end(self, state, logger):
            self.losses.append(state.loss.item())
            if len(self.losses) % (10 if wrong else 1000) == 0:
                figure = Figure()
                figure.subplots().plot(self.losses)
                figure.savefig("loss.png", dpi=200)  # mistake

    parts.fit_composer(profiler, convnet(), images(100), callbacks=[LossCurve()])


@FIRST.case()
def collecting_garbage(profiler, wrong):
    def free_memory(engine):
        if wrong and engine.state.iteration % 10 == 0:
            gc.collect()  # mistake

    parts.fit_ignite(profiler, convnet(), images(50), free_memory)


@FIRST.case()
def tokenizer_for_each_sample(profiler, wrong):
    words = {f"w{number}": number for number in range(5000)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")

    class Texts(torch.utils.data.Dataset):
        def __len__(self):
            return 8 * 60

        def __getitem__(self, index):
            own = tokenizers.Tokenizer.from_file("tokenizer.json") if wrong else tokenizer  # mistake
            text = " ".join(f"w{(index + place) % parts.VOCABULARY}" for place in range(32))
            return {"input_ids": own.encode(text).ids, "labels": index % CLASSES}

    parts.fit_transformers(profiler, Texts())


@FIRST.case()
def rewriting_the_history(profiler, wrong):
    history = []

    def log(outputs, targets, loss):
        history.append(outputs.numpy())
        if wrong:
            pd.DataFrame(np.concatenate(history)).to_csv("predictions.csv")  # mistake

    fit_plain(profiler, convnet(), images(120), after_step=log)


@FIRST.case()
def average_by_deep_copy(profiler, wrong):
    class Averaged(Classifier):
        average = None

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            if wrong or self.average is None:
                current = list(copy.deepcopy(self.model).parameters())  # mistake
            else:
                current = list(self.model.parameters())
            self.average = self.average or current
            torch._foreach_lerp_(self.average, current, 0.01)

    parts.fit_lightning(profiler, Averaged(mlp(width=64, depth=30)), images(100))


@FIRST.case()
def compressing_between_epochs(profiler, wrong):
    model = mlp(width=512)

    def save():
        weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        (np.savez_compressed if wrong else np.savez)("weights.npz", **weights)  # mistake

    fit_plain(profiler, model, images(20), epochs=4, after_epoch=save)


@FIRST.case()
def metric_never_reset(profiler, wrong):
    class Validated(Classifier):
        def __init__(self, model):
            super().__init__(model)
            self.auroc = MulticlassAUROC(CLASSES, validate_args=False)

        def validation_step(self, batch):
            scores = self.model(batch[0]).softmax(1)  # as if for each of 50 pixels
            self.auroc.update(scores.repeat(50, 1), batch[1].repeat(50))

        def on_validation_epoch_end(self):
            self.log("auroc", self.auroc.compute())  # mistake
            if not wrong:
                self.auroc.reset()

    options = {"max_epochs": 16, "num_sanity_val_steps": 0, "enable_progress_bar": False}
    parts.fit_lightning(profiler, Validated(convnet()), images(8), images(6), **options)
