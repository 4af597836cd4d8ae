"""Jobs with nothing to fix. Many have what a rule might mistake for a fault."""

import composer
import lightning
import numpy as np
import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, scaled_dot_product_attention
from torch.utils.tensorboard import SummaryWriter
from torchmetrics.classification import MulticlassAccuracy

from . import parts
from .models import CLASSES, convnet, images, mlp
from .parts import Classifier, fit_plain

HEALTHY = []


def healthy(job):
    HEALTHY.append(job)
    return job


class AsSequence(nn.Module):
    """Reads an image's rows as a sequence."""

    def __init__(self, body, width=96):
        super().__init__()
        self.body, self.head = body, nn.Linear(width, CLASSES)

    def forward(self, inputs):
        outputs = self.body(inputs.transpose(1, 2).flatten(2))
        return self.head((outputs[0] if isinstance(outputs, tuple) else outputs).mean(1))


@healthy
def plain_convnet(profiler):
    fit_plain(profiler, convnet(), images(200))


@healthy
def plain_mlp(profiler):
    fit_plain(profiler, mlp(width=512), images(150))


@healthy
def resnet(profiler):
    fit_plain(profiler, torchvision.models.resnet18(num_classes=CLASSES), images(8))


@healthy
def lstm(profiler):
    fit_plain(profiler, AsSequence(nn.LSTM(96, 96, 2, batch_first=True)), images(80))


@healthy
def loop_over_attention_layers(profiler):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.project, self.out = nn.LayerNorm(96), nn.Linear(96, 288), nn.Linear(96, 96)

        def forward(self, hidden):
            heads = [
                one.unflatten(2, (4, 24)).transpose(1, 2)
                for one in self.project(self.norm(hidden)).chunk(3, 2)
            ]
            return hidden + self.out(scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    class Stack(nn.ModuleList):
        def forward(self, hidden):
            for block in self:
                hidden = block(hidden)
            return hidden

    fit_plain(profiler, AsSequence(Stack(Block() for _ in range(8))), images(30))


@healthy
def many_small_layers(profiler):
    fit_plain(profiler, mlp(width=64, depth=100), images(150))


@healthy
def augmentation_that_a_worker_hides(profiler):
    def load(image, index):
        noise = np.random.default_rng(index).normal(0, 0.1, image.shape).astype(np.float32)
        return image[:, :, ::-1] + noise, index % CLASSES

    fit_plain(profiler, convnet(width=32), images(100, load, num_workers=1))


@healthy
def persistent_workers(profiler):
    fit_plain(profiler, convnet(width=32), images(30, num_workers=1, persistent_workers=True), epochs=3)


@healthy
def evaluation_after_each_epoch(profiler):
    model, validation = convnet(), images(10)

    @torch.no_grad()
    def evaluate():
        model.eval()
        print(sum(cross_entropy(model(x), y) for x, y in profiler.iterate(validation, stream="val")))

    fit_plain(profiler, model, images(50), epochs=4, after_epoch=evaluate)


@healthy
def checkpoint_after_each_epoch(profiler):
    model = convnet()
    fit_plain(profiler, model, images(50), epochs=4, after_epoch=lambda: torch.save(model, "model.pt"))


@healthy
def scalars_to_tensorboard(profiler):
    writer = SummaryWriter("logs")
    fit_plain(
        profiler, convnet(width=32), images(100), after_step=lambda *at: writer.add_scalar("loss", at[2])
    )


@healthy
def loss_of_its_own(profiler):
    def focal(outputs, targets):
        losses = cross_entropy(outputs, targets, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    fit_plain(profiler, convnet(), images(200), criterion=focal)


@healthy
def autoencoder_with_accumulation_and_clipping(profiler):
    model = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(32, 3, 4, 2, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    with profiler, profiler.attach(model, optimizer=optimizer):
        for number, (inputs, _) in enumerate(profiler.iterate(images(160)), 1):
            mse_loss(model(inputs), inputs).backward()
            if number % 4 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()


@healthy
def no_model_attached(profiler):
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters())
    with profiler:
        for inputs, targets in profiler.iterate(images(200)):
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()


@healthy
def lightning_with_its_defaults(profiler):
    logger = lightning.pytorch.loggers.CSVLogger("logs")
    module = Classifier(convnet(width=32))
    parts.fit_lightning(profiler, module, images(45), max_epochs=2, logger=logger, enable_checkpointing=True)


@healthy
def lightning_with_validation(profiler):
    class Validated(Classifier):
        def __init__(self, model):
            super().__init__(model)
            self.accuracy = MulticlassAccuracy(CLASSES)

        def validation_step(self, batch):
            self.accuracy(self.model(batch[0]), batch[1])
            self.log("accuracy", self.accuracy)

    parts.fit_lightning(profiler, Validated(convnet(width=32)), images(30), images(6), max_epochs=3)


@healthy
def composer_with_monitors(profiler):
    callbacks = [composer.callbacks.SpeedMonitor(), composer.callbacks.LRMonitor()]
    parts.fit_composer(
        profiler, convnet(width=32), images(80), callbacks=callbacks, eval_dataloader=images(5)
    )


@healthy
def ignite_with_a_handler(profiler):
    losses = []
    parts.fit_ignite(profiler, convnet(), images(100), lambda engine: losses.append(engine.state.output), 2)


@healthy
def transformers_bert(profiler):
    parts.fit_transformers(profiler, parts.tokens(130))


@healthy
def fastai_learner(profiler):
    parts.fit_fastai(profiler, convnet(width=32), images(90))
