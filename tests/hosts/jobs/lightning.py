from importlib import import_module

import torch

from . import parts

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Job(parts.Job):
    package = "lightning.pytorch"
    eval_stream = "val"
    slow_callback = ("Note#2", "on_train_batch_end")

    def __init__(self, on, callbacks=(), **options):
        lightning = import_module(self.package)

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

            def validation_step(self, batch, batch_idx, dataloader_idx=0):
                return self.net(batch[0])

            test_step = predict_step = validation_step

            def configure_optimizers(self):
                return parts.Descent(self.parameters(), on)

        class Note(lightning.Callback):
            def __init__(self, place):
                self.place = place

            def on_train_batch_end(self, *_):
                on(self.place)

        self.on, self.module = on, Module()
        self.model = self.module.net = parts.Net(on)
        callbacks = [Note("quick callback"), Note("callback"), *callbacks]
        self.host = lightning.Trainer(callbacks=callbacks, **{**QUIET, "max_epochs": 2, **options})

    def run(self):
        held_out = parts.loader(parts.EVAL_BATCHES, self.on, "eval data")
        self.host.fit(self.module, parts.loader(on=self.on), held_out)

    def touched(self):
        trainer, epoch_loop = self.host, self.host.fit_loop.epoch_loop
        loops = [trainer.fit_loop, epoch_loop, epoch_loop.val_loop, trainer.test_loop, trainer.predict_loop]
        return [trainer, self.module, trainer.strategy, trainer.profiler, *loops, *trainer.callbacks]
