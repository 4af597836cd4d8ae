"""Hugging Face Transformers' Trainer."""

import math
from collections.abc import Callable
from typing import Any

from ..record.accounts import PHASE, Account
from ..record.job import length_of
from .adapter import Adapter
from .callbacks import Dispatch, is_own
from .driver import Lap
from .seams import timed

# After the first comes the update; after the second, the scheduler and zero_grad.
_BEFORE_OPTIMIZER = ("on_pre_optimizer_step", "on_optimizer_step")


class Transformers(Adapter):
    NAME = "Transformers"
    CALLS = ("train", "evaluate", "predict")
    SEAMS = (
        "callback_handler.call_event",
        "callback_handler.callbacks",
        "get_batch_samples",
        "_prepare_inputs",
        "compute_loss",
        "accelerator.backward",
        "accelerator.gather",
        "accelerator.clip_grad_norm_",
        "evaluation_loop",
        "prediction_step",
        "_save_checkpoint",
    )

    def hook(self, method: str) -> None:
        trainer = self.host
        self._callbacks = _Callbacks(self.driver.recorder, trainer.callback_handler, "callbacks")
        self._is_loader_empty = False
        self._training: Lap | None = None
        if method != "train":
            self.start(None, device=trainer.args.device)
        self.shadow(trainer.callback_handler, "call_event", self._call_event)
        self.shadow(trainer, "get_batch_samples", self._fetch)
        self.shadow(trainer.accelerator, "gather", self._gather)
        self.shadow(trainer, "evaluation_loop", self._evaluation)
        self.shadow(trainer, "prediction_step", self._prediction_step)
        self.time(trainer, "_prepare_inputs", "to_device")
        self.time(trainer, "compute_loss", "forward")
        self.time(trainer.accelerator, "backward", "backward")
        self.time(trainer.accelerator, "clip_grad_norm_", "optimizer")
        self.time(trainer, "_save_checkpoint", "checkpoint")
        for name in ("compute_metrics", "preprocess_logits_for_metrics"):
            if getattr(trainer, name, None):
                self.time(trainer, name, "metrics")

    def _call_event(self, dispatch: Callable[..., Any], /, event: str, *args: Any, **kwargs: Any) -> Any:
        if event in ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"):
            with self.faults.guard("hooking into Transformers"):
                self._between_steps(event)
        if not self.is_recording:
            return dispatch(event, *args, **kwargs)
        if lap := self.lap:
            lap.switch(None)
        control = self._callbacks.run(event, dispatch, (event, *args), kwargs)
        if lap and event in _BEFORE_OPTIMIZER:
            lap.switch(PHASE["optimizer"])
        elif lap and event == "on_prediction_step" and lap is not self._training:
            lap.end_batch()
            lap.begin_fetch()
            if lap.is_used_up:
                lap.end_batches()
        return control

    def _between_steps(self, event: str) -> None:
        trainer, name = self.host, self.stream or "train"
        step = trainer.state.global_step
        if event == "on_train_begin":
            self.close_lap(is_complete=False)  # auto_find_batch_size starts again after running out of memory
            if self.call is None:  # not earlier: the checkpoint to resume from is loaded only now
                self.start(name, resumed=step > 0, device=trainer.args.device)
            self._is_first_epoch = True
        elif event == "on_epoch_begin":
            loader = trainer.callback_handler.train_dataloader
            batches = length_of(loader)
            length = batches and math.ceil(batches / trainer.args.gradient_accumulation_steps)
            first_batch = step % length if length and self._is_first_epoch else 0
            place = {"epoch": int(trainer.state.epoch or 0), "first_step": step, "first_batch": first_batch}
            self.open_lap(name, loader, length=length, **place)
            self._training = self.lap
            self._is_first_epoch = self._is_loader_empty = False
        elif self.lap:
            self.lap.end_batch()
            self.lap.end_batches()

    def _fetch(self, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """All of a step's microbatches are fetched at once, before on_step_begin."""
        if (lap := self.lap) is None or self._is_loader_empty:
            return fetch(*args, **kwargs)
        lap.end_batch()  # only now, because evaluation and saving follow on_step_end
        lap.begin_fetch()
        fetched = fetch(*args, **kwargs)
        if fetched[0]:
            lap.begin_step()
        else:  # the Trainer goes on asking a loader of unknown length, up to max_steps times
            self._is_loader_empty = True
            lap.end_batches()
        return fetched

    def _gather(self, gather: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The fetch may end by summing the ranks' label counts. Waiting for a rank is no data wait."""
        if (lap := self.lap) and lap is self._training and lap.is_fetching and self.is_recording:
            lap.switch(None)
        return gather(*args, **kwargs)

    def _evaluation(self, run: Callable[..., Any], /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with self.inner_laps():
            self.open_lap(str(kwargs.get("metric_key_prefix", "eval")), dataloader)
            if self.lap:
                self.lap.begin_fetch()
            output = run(dataloader, *args, **kwargs)
            if self.lap:
                self.lap.end_batches()
            return output

    def _prediction_step(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.lap and self.lap is not self._training:  # a subclass may evaluate in a loop of its own
            self.lap.begin_step()
        return timed(self.timeline, PHASE["forward"], run, *args, **kwargs)


class _Callbacks(Dispatch):
    def plan(self, member: Any, name: str, event: Any) -> tuple[Any, Account | None]:
        is_timed = is_own(member, event, ("transformers",), ("TrainerCallback",))
        return member, self.account(name, event) if is_timed else None


ADAPTER = Transformers
