"""The TensorBoard tab."""

from tensorboard.plugins.base_plugin import TBLoader


class LoopprofPlugin(TBLoader):
    pass
