"""Small models and their data, which need no trainer."""

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH, CLASSES = 32, 10


def convnet(*after_stem, width=16):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, stride=2, padding=1),
        nn.ReLU(),
        *after_stem,
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * width, CLASSES),
    )


def mlp(width=256, depth=3):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, width), *layers, nn.Linear(width, CLASSES))


class Images(Dataset):
    """Enough images for so many steps. `load(image, index)` stands for the dataset's own work."""

    def __init__(self, steps, load=None):
        self.images = np.random.default_rng(0).random((256, 3, 32, 32), np.float32)
        self.length, self.load = steps * BATCH, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = self.images[index % len(self.images)]
        return self.load(image, index) if self.load else (image, index % CLASSES)


def images(steps, load=None, **options):
    return DataLoader(Images(steps, load), BATCH, **options)
