"""A job of docs/slow-line.md: a small image classifier whose loader decodes and shrinks large JPEGs."""

import argparse
import io
import warnings

import numpy as np
import torch
from composer import Trainer
from composer.models import ComposerClassifier
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from composer_loopprof import Profiler

CLASSES = 10


class Photos(Dataset):
    """JPEGs of 640 by 480 pixels, made up here so that there is nothing to download."""

    def __init__(self, length):
        self._length, self._files = length, []
        for pixels in np.random.default_rng(0).integers(256, size=(CLASSES, 60, 80, 3), dtype=np.uint8):
            Image.fromarray(pixels).resize((640, 480)).save(file := io.BytesIO(), "JPEG")
            self._files.append(file.getvalue())

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        label = index % CLASSES
        photo = Image.open(io.BytesIO(self._files[label])).resize((64, 64))
        return torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255, label


def network():
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for inputs, outputs in ((3, 32), (32, 64), (64, 128))
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128 * 8 * 8, CLASSES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_name")
    parser.add_argument("--workers", type=int, default=0)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The profiler is enabled")  # Composer's, about its own profiler
    torch.set_num_threads(1)  # leaves a core for a worker, even on a small machine

    workers = arguments.workers
    model = ComposerClassifier(network(), num_classes=CLASSES)
    Trainer(
        model=model,
        train_dataloader=DataLoader(Photos(960), 16, num_workers=workers, persistent_workers=workers > 0),
        optimizers=torch.optim.SGD(model.parameters(), lr=0.01),
        max_duration="2ep",
        run_name=arguments.run_name,
        progress_bar=False,
        device="cpu",
        profiler=Profiler(),
    ).fit()


if __name__ == "__main__":
    main()
