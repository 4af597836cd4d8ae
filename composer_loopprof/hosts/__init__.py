"""One adapter per trainer, which turns its events into passes, steps and phases.

This module lists the trainers. It imports none of them, and not torch.
"""

from importlib import import_module
from typing import Any

from ..imports import own_imports

# The module that defines a trainer's class: that class's name, and the module of its adapter.
TRAINERS = {
    "composer.trainer.trainer": ("Trainer", "composer.adapter"),
    "ignite.engine.engine": ("Engine", "ignite"),
    "fastai.learner": ("Learner", "fastai"),
    "emloop.main_loop": ("MainLoop", "emloop"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "lightning"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "lightning"),
    "transformers.trainer": ("Trainer", "transformers"),
}

DESCRIBED = (
    "a Trainer of Composer, Lightning or Transformers, "
    "an Ignite Engine, a fastai Learner or an emloop MainLoop"
)


def adapter_class(trainer: object) -> Any:
    """Imports and returns the class of the adapter for a trainer; None if the trainer is no trainer."""
    for kind in type(trainer).__mro__:
        name, module = TRAINERS.get(kind.__module__, (None, None))
        if name == kind.__name__:
            with own_imports():
                return import_module(f".{module}", __name__).ADAPTER
    return None
