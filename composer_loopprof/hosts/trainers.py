"""The trainers that can be attached to. This module imports none of them, and not torch."""

# The module that defines a trainer's class: that class's name, and the module of its adapter.
TRAINERS = {
    "composer.trainer.trainer": ("Trainer", "composer"),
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


def adapter_of(host: object) -> str | None:
    for kind in type(host).__mro__:
        name, adapter = TRAINERS.get(kind.__module__, (None, None))
        if name == kind.__name__:
            return adapter
    return None
