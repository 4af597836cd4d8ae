"""Jobs whose GPU is busy and could be faster, each with its fixed twin. The right answer is a kind."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, embedding, interpolate

from ..casebook.case import Book
from .training import (
    CUDA,
    SIDE,
    fit_plain,
    gpt2,
    image_batches,
    image_loss,
    resnet,
    text_loss,
    token_batches,
)

BUSY_CASES = Book()


@BUSY_CASES.case("unfused_attention")
def attention_written_out(profiler, wrong):
    model = gpt2(n_positions=2_048, attn_implementation="eager" if wrong else "sdpa")
    fit_plain(profiler, model, token_batches(40, sequences=8, length=2_048), text_loss)


@BUSY_CASES.case("unfused_operators")
def activation_written_out(profiler, wrong):
    model = gpt2(activation_function="gelu_new") if wrong else gpt2()
    fit_plain(profiler, model, token_batches(sequences=32), text_loss)


@BUSY_CASES.case("unfused_optimizer")
def default_optimizer(profiler, wrong):
    model = gpt2(n_embd=2_560, n_head=20, n_layer=8)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=None if wrong else True)
    fit_plain(profiler, model, token_batches(sequences=4), text_loss, optimizer=optimizer)


@BUSY_CASES.case("memory_layout")
def channels_first(profiler, wrong):
    layout = torch.contiguous_format if wrong else torch.channels_last

    def loss_of(model, batch):
        images, labels = (part.to(CUDA, non_blocking=True) for part in batch)
        return cross_entropy(model(images.permute(0, 3, 1, 2).contiguous(memory_format=layout) / 255), labels)

    fit_plain(profiler, resnet().to(memory_format=layout), image_batches(50, size=256), loss_of)


@BUSY_CASES.case("unaligned_shapes")
def odd_vocabulary(profiler, wrong):
    model = gpt2(n_layer=4, vocab_size=50_305 if wrong else 50_368)
    fit_plain(profiler, model, token_batches(sequences=32), text_loss)


@BUSY_CASES.case("recomputation")
def checkpointing_with_memory_to_spare(profiler, wrong):
    model = gpt2(n_embd=2_048, n_head=16)
    if wrong:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    fit_plain(profiler, model, token_batches(40, sequences=32), text_loss)


@BUSY_CASES.case("autotuning")
def benchmark_with_new_sizes(profiler, wrong):
    torch.backends.cudnn.benchmark = wrong
    sides = iter(range(SIDE, 2 * SIDE))

    def loss_of(model, batch):
        images, labels = (part.to(CUDA, non_blocking=True) for part in batch)
        return cross_entropy(model(interpolate(images.permute(0, 3, 1, 2) / 255, next(sides))), labels)

    fit_plain(profiler, resnet(), image_batches(25), loss_of)


@BUSY_CASES.case("slow_kernel")
def table_read_by_indexing(profiler, wrong):
    """The backward pass of indexing adds up the gradients of equal indices one after another."""
    model = gpt2(n_layer=4)
    model.segments = nn.Parameter(torch.zeros(2, model.config.n_embd, device=CUDA))

    def loss_of(model, batch):
        tokens = batch.to(CUDA, non_blocking=True)
        segments = model.segments[tokens % 2] if wrong else embedding(tokens % 2, model.segments)
        return model(inputs_embeds=model.transformer.wte(tokens) + segments, labels=tokens).loss

    fit_plain(profiler, model, token_batches(40, sequences=64), loss_of)


@BUSY_CASES.case("full_precision")
def convolutions_in_tf32(profiler, wrong):
    fit_plain(profiler, resnet(), image_batches(50, size=256), image_loss, is_mixed=not wrong)


@BUSY_CASES.case("full_precision")
def trains_in_float64(profiler, wrong):
    model = gpt2(n_layer=4)
    fit_plain(profiler, model.double() if wrong else model, token_batches(30), text_loss, is_mixed=not wrong)


@BUSY_CASES.case("graph_breaks")
def prints_in_each_block(profiler, wrong):
    class Block(nn.Linear):
        def forward(self, hidden):
            hidden = hidden + super().forward(hidden).tanh()
            if wrong:
                print(end="")
            return hidden / hidden.square().mean(-1, keepdim=True).sqrt()

    with CUDA:
        model, batches = nn.Sequential(*(Block(512, 512) for _ in range(48))), [torch.randn(4_096, 512)] * 200
    model.compile(mode="reduce-overhead")
    fit_plain(profiler, model, batches, lambda model, batch: model(batch).mean())
