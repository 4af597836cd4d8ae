import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper

from . import parts


class Note(Callback):
    run_valid = False

    def __init__(self, on, place, order=0):
        self.plant, self.place, self.order = parts.Planted(on), place, order

    def after_batch(self):
        self.plant(self.place)


class Job(parts.Job):
    eval_stream = "valid"
    slow_callback = ("Note#2", "after_batch")

    def __init__(self, on):
        self.model = parts.Net(on)
        train, valid = parts.Pairs(on=on), parts.Pairs(parts.EVAL_BATCHES, on, "eval data")
        loaders = [TfmdDL(pairs, bs=1, num_workers=0) for pairs in (train, valid)]
        for loader in loaders:
            loader._n_inp = 1  # or it would read a batch to find out
        self.host = Learner(
            DataLoaders(*loaders, device=torch.device("cpu")),
            self.model,
            loss_func=torch.nn.MSELoss(),
            cbs=[Note(on, "quick callback"), Note(on, "callback")],
        )
        self.host.opt = OptimWrapper(opt=parts.Descent(self.model.parameters(), on))
        self.host.logger = lambda values: None

    def run(self):
        with self.host.no_mbar():
            self.host.fit(2)
