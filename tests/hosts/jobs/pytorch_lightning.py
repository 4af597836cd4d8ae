from . import lightning


class Job(lightning.Job):
    package = "pytorch_lightning"
