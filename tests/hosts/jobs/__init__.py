"""The same tiny job on each real host. `on(place)` is called in each part of it, for tests to plant in."""

from importlib import import_module

import pytest
import torch

TRAINERS = ("ignite", "fastai", "emloop", "lightning", "pytorch_lightning", "transformers")
# fastai 2.8 imports it, and the newest torch has dropped it.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


def job_of(host):
    """Skips the test only for the two hosts that are known not to work beside every torch."""
    if host == "composer":
        pytest.importorskip("composer")
    if host == "fastai" and not HAS_TORCHSCRIPT:
        pytest.importorskip("fastai.learner", exc_type=ImportError)
    return import_module(f".{host}", __name__).Job
