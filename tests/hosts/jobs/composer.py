import torch
from composer import Callback, Trainer
from composer.models import ComposerModel

from . import parts


class Wrapped(ComposerModel):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, outputs, batch):
        return torch.nn.functional.mse_loss(outputs, batch[1])

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs


class Note(Callback):
    def __init__(self, on, place):
        self.on, self.place = on, place

    def batch_end(self, state, logger):
        self.on(self.place)


class Job(parts.Job):
    slow_callback = ("Note#2", "batch_end")

    def __init__(self, on, **options):
        self.model = parts.Net(on)
        self.host = Trainer(
            model=Wrapped(self.model),
            optimizers=parts.Descent(self.model.parameters(), on),
            train_dataloader=parts.loader(on=on),
            eval_dataloader=parts.loader(parts.EVAL_BATCHES, on, "eval data"),
            callbacks=[Note(on, "quick callback"), Note(on, "callback")],
            max_duration="2ep",
            spin_dataloaders=False,
            progress_bar=False,
            device="cpu",
            seed=0,
            **options,
        )

    def run(self):
        self.host.fit()

    def touched(self):
        return [self.host, self.model, self.host.engine, self.host.state, *self.host.state.optimizers]
