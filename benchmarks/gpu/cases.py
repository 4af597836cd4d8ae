"""Mistakes that people make on a GPU, each with its fixed twin, and healthy jobs."""

import copy
import os

import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from ..casebook.case import Book
from .training import (
    CUDA,
    LENGTH,
    SEQUENCES,
    SIDE,
    STEPS,
    VOCABULARY,
    composer_trainer,
    fit_lightning,
    fit_plain,
    fit_transformers,
    gpt2,
    image_batches,
    image_loss,
    photos,
    resnet,
    text_loss,
    token_batches,
)

CASES = Book()


@CASES.case("full_precision")
def trains_in_fp32(profiler, wrong):
    fit_plain(profiler, gpt2(), token_batches(30), text_loss, is_mixed=not wrong)


@CASES.case("num_workers=0")
def no_workers(profiler, wrong):
    fit_plain(profiler, resnet(), photos(Image.open, 40, workers=0 if wrong else 8), image_loss)


@CASES.case()
def large_photos(profiler, wrong):
    def load(file):
        if wrong:  # the twin's were made small ahead of training
            return Image.open(file).resize((SIDE, SIDE), Image.LANCZOS)  # mistake
        return Image.open(file)

    fit_plain(profiler, resnet(), photos(load, 48, side=800 if wrong else SIDE), image_loss)


@CASES.case("slow_copies")
def pageable_floats(profiler, wrong):
    batches = image_batches()
    if wrong:
        batches = [(batches[0][0].float(), batches[0][1])] * len(batches)
    fit_plain(profiler, resnet(), batches, image_loss)


@CASES.case()
def item_for_each_gradient(profiler, wrong):
    model, norms = resnet(), []

    def log_norm():
        gradients = [weights.grad for weights in model.parameters()]
        if wrong:
            norms.append(sum(gradient.norm().item() ** 2 for gradient in gradients))  # mistake
        else:
            norms.append(torch.nn.utils.get_total_norm(gradients))

    fit_plain(profiler, model, image_batches(), image_loss, before_update=log_norm)


@CASES.case()
def empties_the_cache(profiler, wrong):
    def free_memory(number, loss):
        if wrong:
            torch.cuda.empty_cache()  # mistake

    fit_plain(profiler, gpt2(), token_batches(40), text_loss, after_step=free_memory)


@CASES.case()
def accuracy_on_the_cpu(profiler, wrong):
    hits = []

    def loss_of(model, batch):
        tokens = batch.to(CUDA, non_blocking=True)
        outputs = model(tokens, labels=tokens)
        logits = outputs.logits.detach()[:2]
        if wrong:
            guesses = logits.float().cpu().numpy().argmax(-1)  # mistake
            hits.append((guesses == batch[:2].numpy()).sum())
        else:
            hits.append((logits.argmax(-1) == tokens[:2]).sum())
        return outputs.loss

    fit_plain(profiler, gpt2(), token_batches(40), loss_of)


@CASES.case()
def loss_for_each_sample(profiler, wrong):
    def loss_of(model, batch):
        images, labels = (part.to(CUDA, non_blocking=True) for part in batch)
        logits = model(images.permute(0, 3, 1, 2) / 255)
        if wrong:
            pairs = zip(logits, labels, strict=True)
            return sum(cross_entropy(row, label) for row, label in pairs if label >= 0)  # mistake
        return cross_entropy(logits, labels, reduction="sum")

    fit_plain(profiler, resnet(), image_batches(50), loss_of)


@CASES.case("anomaly detection")
def anomaly_detection(profiler, wrong):
    with torch.autograd.set_detect_anomaly(wrong):
        fit_plain(profiler, gpt2(), token_batches(25), text_loss)


@CASES.case("CUDA_LAUNCH_BLOCKING")
def launch_blocking(profiler, wrong):
    if wrong:
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    fit_plain(profiler, resnet(), image_batches(), image_loss)


@CASES.case("Launch less")
def small_batch(profiler, wrong):
    fit_plain(profiler, resnet(), image_batches(size=8 if wrong else 128), image_loss)


@CASES.case()
def average_on_the_cpu(profiler, wrong):
    from composer import Callback

    model = gpt2()
    averages = list(copy.deepcopy(model).to("cpu" if wrong else CUDA).requires_grad_(False).parameters())

    class Average(Callback):
        def batch_end(self, state, logger):
            for average, weights in zip(averages, model.parameters(), strict=True):
                average.lerp_(weights.detach().to(average.device), 0.01)  # mistake

    composer_trainer(model, token_batches(30), callbacks=[Average()], profiler=profiler).fit()


@CASES.case()
def saves_often(profiler, wrong):
    model = resnet()

    def save(number, loss):
        if wrong and number % 10 == 9:
            torch.save(model.state_dict(), "weights.pt")  # mistake

    fit_plain(profiler, model, image_batches(), image_loss, after_step=save)


@CASES.case("padding")
def pads_to_the_limit(profiler, wrong):
    length = LENGTH if wrong else 128
    mask = torch.arange(length) < torch.randint(64, 129, (STEPS * SEQUENCES, 1))
    tokens = torch.randint(VOCABULARY, mask.shape)
    samples = [
        {"input_ids": row, "attention_mask": used.long(), "labels": row.where(used, -100)}
        for row, used in zip(tokens, mask, strict=True)
    ]
    fit_transformers(profiler, gpt2(), samples)


def resnet_in_a_plain_loop(profiler):
    fit_plain(profiler, resnet(), photos(Image.open), image_loss)


def gpt2_in_a_plain_loop(profiler):
    fit_plain(profiler, gpt2(), token_batches(), text_loss)


def resnet_under_lightning(profiler):
    fit_lightning(profiler, resnet(), image_batches(), image_loss)


def gpt2_under_composer(profiler):
    composer_trainer(gpt2(), token_batches(), profiler=profiler).fit()


def gpt2_under_transformers(profiler):
    tokens = torch.randint(VOCABULARY, (STEPS * SEQUENCES, LENGTH))
    fit_transformers(profiler, gpt2(), [{"input_ids": row, "labels": row} for row in tokens])


HEALTHY = [
    resnet_in_a_plain_loop,
    gpt2_in_a_plain_loop,
    resnet_under_lightning,
    gpt2_under_composer,
    gpt2_under_transformers,
]
# Jobs that are left out where their trainer is not installed.
NEEDS = {average_on_the_cpu: "composer", gpt2_under_composer: "composer", resnet_under_lightning: "lightning"}
