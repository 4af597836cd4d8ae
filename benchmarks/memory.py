"""How well one batch size predicts another's memory, on real models on a CPU.

    python -m benchmarks.memory [JOB ...]

Each job runs with a small batch and a large one. The small run is asked for the largest batch whose tensors
fit into the large run's peak. The right answer is the large batch, and a larger one would not have fitted.
"""

import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.analysis.memory.peak import Memory
from composer_loopprof.memory.batches import largest_batch


class Text(nn.Module):
    def __init__(self, vocabulary: int = 256, width: int = 64, recomputes: bool = False) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        layers = (nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True) for _ in range(3))
        self.layers, self.recomputes = nn.ModuleList(layers), recomputes

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        logits = self.head(x)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(32, 64)

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        state = None
        for moment in series.unbind(1):
            state = self.cell(moment, state)
        return state


def _tokens(batch: int) -> torch.Tensor:
    return torch.randint(256, (batch, 32))


def _convolutions() -> nn.Module:
    blocks = [nn.Sequential(nn.Conv2d(c, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for c in (3, 16, 16)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1))


def _square() -> nn.Module:
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(128, 128), nn.GELU())))


# The model, its batches, the two sizes, and the options of `measure`.
JOBS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], torch.Tensor], int, int, dict[str, Any]]] = {
    "transformer": (Text, _tokens, 4, 64, {}),
    "logits": (lambda: Text(vocabulary=8000), _tokens, 2, 40, {}),
    "checkpointed": (lambda: Text(recomputes=True), _tokens, 4, 64, {}),
    "autocast": (Text, _tokens, 2, 40, {"autocast": True}),
    "peak in the update": (lambda: Text(width=192), _tokens, 1, 40, {"foreach": True}),
    "accumulation": (Text, _tokens, 4, 64, {"microbatches": 2}),
    "convolutions": (_convolutions, lambda batch: torch.randn(batch, 3, 32, 32), 8, 128, {}),
    "batch as wide as the layers": (_square, lambda batch: torch.randn(batch, 128), 128, 4096, {}),
    "the same under autocast": (
        _square,
        lambda batch: torch.randn(batch, 128),
        128,
        2048,
        {"autocast": True},
    ),
    "recurrent": (Recurrent, lambda batch: torch.randn(batch, 100, 32), 8, 128, {}),
}


def measure(
    model: nn.Module,
    batch: torch.Tensor,
    autocast: bool = False,
    foreach: bool = False,
    microbatches: int = 1,
) -> Memory:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    with tempfile.TemporaryDirectory() as folder:
        schedule = cyclic_schedule(skip_first=1, wait=0, warmup=1, active=1, repeat=1)
        profiler = Profiler(schedule, folder=folder, quiet=True)
        with profiler.attach(model, optimizer=optimizer), profiler:
            for whole in profiler.iterate([torch.cat([batch] * microbatches)] * 3):
                optimizer.zero_grad()
                for part in whole.chunk(microbatches):
                    with torch.autocast("cpu", enabled=autocast):
                        loss = model(part).mean()
                    loss.backward()
                optimizer.step()
        memory = load(folder)._analysis.memory
    assert memory
    return memory


def predicted(name: str) -> int | None:
    model, batches, small, large, options = JOBS[name]
    first, second = (measure(model(), batches(size), **options) for size in (small, large))
    assert (first.batch, second.batch) == (small, large)
    return largest_batch(first.allocations, small, second.peak_bytes, is_cached=False)


def main() -> int:
    shares = []
    for name in sys.argv[1:] or JOBS:
        _, _, small, large, _ = JOBS[name]
        fits = predicted(name) or 0
        shares.append(fits / large)
        print(f"{name:30} from a batch of {small:3}: {fits:5,} of {large:5,} ({shares[-1]:.0%})")
    return int(max(shares) > 1 or min(shares) < 0.8)


if __name__ == "__main__":
    sys.exit(main())
