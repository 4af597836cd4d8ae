import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from . import parts


class WithLoss(torch.nn.Module):
    def __init__(self, on):
        super().__init__()
        self.net = parts.Net(on)

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": torch.nn.functional.mse_loss(logits, labels), "logits": logits}


class Named(parts.Pairs):
    def __getitem__(self, index):
        return dict(zip(("x", "labels"), super().__getitem__(index), strict=True))


class Note(TrainerCallback):
    def __init__(self, on, place):
        self.on, self.place = on, place

    def on_step_end(self, args, state, control, **kwargs):
        self.on(self.place)


class Job(parts.Job):
    slow_callback = ("Note#2", "on_step_end")

    def __init__(self, on, **options):
        self.model = WithLoss(on)
        defaults = {
            "num_train_epochs": 2,
            "per_device_train_batch_size": 1,
            "per_device_eval_batch_size": 1,
            "eval_strategy": "epoch",
            "save_strategy": "no",
            "report_to": [],
        }
        arguments = TrainingArguments("out", use_cpu=True, disable_tqdm=True, **{**defaults, **options})
        self.host = Trainer(
            self.model,
            arguments,
            train_dataset=Named(on=on),
            eval_dataset=Named(parts.EVAL_BATCHES, on, "eval data"),
            optimizers=(parts.Descent(self.model.parameters(), on), None),
            callbacks=[Note(on, "quick callback"), Note(on, "callback")],
        )

    def run(self):
        self.host.train()

    def touched(self):
        return [self.host, self.model, self.host.callback_handler, self.host.accelerator]
