"""The models and data of the example jobs in yamls/."""

import sysconfig
from pathlib import Path
from typing import Any

import torch
from composer.metrics import LanguageCrossEntropy
from composer.models import ComposerModel
from composer.utils import dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

_BYTES = 256


class SourceText(Dataset):
    """Windows of the text in `folder`, or of the standard library's sources, which every machine has.

    Every tenth file is for validation. Tokens are bytes, unless a Hugging Face tokenizer is given.
    """

    def __init__(
        self,
        samples: int,
        length: int = 64,
        validation: bool = False,
        tokenizer: Any = None,
        folder: str | None = None,
    ) -> None:
        root = Path(folder or sysconfig.get_path("stdlib"))
        files = sorted(path for pattern in ("*.py", "*.txt") for path in root.glob(pattern))
        tokens: list[int] = []
        for index, path in enumerate(files):
            if (index % 10 == 9) == validation and len(tokens) < samples * length:
                content = path.read_bytes()
                if tokenizer is None:
                    tokens += content
                else:
                    tokens += tokenizer(content.decode(errors="replace"), verbose=False)["input_ids"]
        samples = min(samples, len(tokens) // length)
        if not samples:
            raise ValueError(f"{root} has too little text in *.py and *.txt files")
        self._windows = torch.tensor(tokens[: samples * length]).view(samples, length)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"input_ids": self._windows[index], "labels": self._windows[index]}


class SmallLanguageModel(ComposerModel):
    """A causal transformer over bytes."""

    def __init__(self, width: int = 128, layers: int = 2, heads: int = 4, max_length: int = 256) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_BYTES, width)
        self.positions = nn.Embedding(max_length, width)
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, _BYTES)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        inputs = batch["input_ids"][:, :-1]
        length = inputs.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=inputs.device)
        hidden = self.tokens(inputs) + self.positions.weight[:length]
        return self.head(self.blocks(hidden, mask, is_causal=True))

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return functional.cross_entropy(outputs.flatten(0, 1), batch["labels"][:, 1:].flatten())

    def eval_forward(self, batch: dict[str, Tensor], outputs: Tensor | None = None) -> Tensor:
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
        return {"LanguageCrossEntropy": LanguageCrossEntropy()}

    def update_metric(self, batch: dict[str, Tensor], outputs: Tensor, metric: Any) -> None:
        metric.update(outputs, batch["labels"][:, 1:].contiguous())


def loader(dataset: Dataset, batch_size: int, shuffle: bool = False, num_workers: int = 0) -> DataLoader:
    """A DataLoader that gives each rank its own part of the data."""
    sampler = dist.get_sampler(dataset, shuffle=shuffle)
    return DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=num_workers, persistent_workers=num_workers > 0
    )
