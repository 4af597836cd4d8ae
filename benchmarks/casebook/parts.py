"""The healthy parts of the jobs: a model of text, and a training loop for each host."""

import ignite.engine
import lightning
import torch
import transformers
from composer import Trainer
from composer.models import ComposerClassifier
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from torch.nn.functional import cross_entropy

from .models import CLASSES, images

VOCABULARY = 500


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=CLASSES, **sizes)
    return transformers.BertForSequenceClassification(config)


def tokens(steps):
    rows = torch.randint(VOCABULARY, (steps * 8, 32))
    return [{"input_ids": row, "labels": index % CLASSES} for index, row in enumerate(rows)]


def fit_plain(profiler, model, loader, epochs=1, criterion=cross_entropy, after_step=None, after_epoch=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with profiler, profiler.attach(model, optimizer=optimizer):
        for _ in range(epochs):
            model.train()
            for inputs, targets in profiler.iterate(loader):
                optimizer.zero_grad()
                outputs = model(inputs)
                loss = criterion(outputs, targets)
                loss.backward()
                optimizer.step()
                if after_step:
                    after_step(outputs.detach(), targets, loss.item())
            if after_epoch:
                after_epoch()


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def fit_lightning(profiler, module, loader, validation=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(**{"max_epochs": 1, "accelerator": "cpu", **quiet, **options})
    profiler.attach(trainer)
    trainer.fit(module, loader, validation)


def fit_composer(profiler, model, loader, **options):
    trainer = Trainer(
        model=ComposerClassifier(model, CLASSES),
        optimizers=torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
        train_dataloader=loader,
        profiler=profiler,
        **{"max_duration": "1ep", "device": "cpu", "progress_bar": False, **options},
    )
    trainer.fit()


def fit_ignite(profiler, model, loader, after_step=None, epochs=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    engine = ignite.engine.create_supervised_trainer(model, optimizer, cross_entropy)
    if after_step:
        engine.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED, after_step)
    profiler.attach(engine, model=model, optimizer=optimizer)
    engine.run(loader, epochs)


def fit_transformers(profiler, dataset, arguments=None, **options):
    usual = {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "use_cpu": True}
    settings = transformers.TrainingArguments("output", **{**usual, **(arguments or {})})
    trainer = transformers.Trainer(bert(), settings, train_dataset=dataset, **options)
    profiler.attach(trainer)
    trainer.train()


def fit_fastai(profiler, model, loader, callbacks=()):
    learner = Learner(DataLoaders(loader, images(2)), model, cross_entropy, cbs=list(callbacks))
    profiler.attach(learner)
    learner.fit(1)
