"""fastai. We are not among the Learner's callbacks, so their order cannot change what lies inside what."""

from collections.abc import Callable
from typing import Any

import torch
from fastai.callback import core

from ..record.labels import PHASE, SpanLabel
from .base.adapter import Adapter
from .base.callbacks import Dispatch, StandIn, is_a, is_own
from .base.patching import argument
from .base.workload import Workload, length_of

# Callbacks raise these to steer the loop.
_NORMAL_FLOW = tuple(getattr(core, f"Cancel{part}Exception") for part in ("Train", "Valid", "Epoch", "Fit"))
# What runs once an event's callbacks are done.
_PHASE_AFTER = {
    "before_batch": "forward",
    "after_pred": "loss",
    "before_backward": "backward",
    "before_step": "optimizer",
}


class Fastai(Adapter):
    NAME = "fastai"
    CALLS = ("fit", "validate", "get_preds", "predict")
    REQUIRES = (
        "_call_one",
        "_do_epoch_train",
        "_do_epoch_validate",
        "all_batches",
        "one_batch",
        "_set_device",
        "cbs.sorted",
    )

    def hook(self, method: str, kwargs: dict[str, Any]) -> None:
        if method == "predict":  # one item, often served in a loop: a recording would cost more than the call
            return
        learner = self.trainer
        self._callbacks = _Callbacks(self.recorder, learner, "cbs", _Unsorted)
        self._after = {event: PHASE[phase] for event, phase in _PHASE_AFTER.items()}
        self._after["after_step"] = self.labels.get("marker", "zero_grad", phase="optimizer")
        self._train = self.stream or "train"
        skipped = kwargs.get("start_epoch", 0)
        self._train_steps = first = skipped and skipped * (length_of(learner.dls.train) or 0)
        self._awaits_update = False
        self.start(self._train if method == "fit" else None, resumed=first > 0, first_step=first)
        self.patch(learner, "_call_one", self._call_one)
        self.patch(learner, "_do_epoch_train", self._train_epoch)
        self.patch(learner, "_do_epoch_validate", self._validation)
        self.patch(learner, "all_batches", self._all_batches)
        self.patch(learner, "one_batch", self._one_batch)
        self.time(learner, "_set_device", PHASE["to_device"])

    def workload(self) -> Workload:
        # The model is moved only once the fit has begun, to where the loaders put their batches.
        device = getattr(self.trainer.dls, "device", None)
        return Workload(
            self.trainer.model, self.trainer.opt, None if device is None else torch.device(device)
        )

    def _call_one(self, dispatch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not self.is_recording:
            return dispatch(*args, **kwargs)
        event = argument(args, kwargs, 0, "event_name")
        is_the_loops = self.pass_ is not None and not self.events_running
        if is_the_loops:
            self.switch(None)
            if event in ("before_step", "after_step"):  # GradientAccumulation cancels in between
                self._awaits_update = event == "before_step"
        self.events_running += 1
        try:
            self._callbacks.run(event, dispatch, args, kwargs)
        finally:
            self.events_running -= 1
        if is_the_loops:
            self.switch(self._after.get(event))

    def _train_epoch(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        learner = self.trainer
        with self.inner_passes(*_NORMAL_FLOW):
            # The real training follows `lr_find`, and the frozen epochs of `fine_tune`.
            is_frozen = getattr(learner.opt, "frozen_idx", 0)
            is_prelude = is_frozen or any(is_a(callback, "LRFinder") for callback in learner.cbs)
            self.open_pass(
                self._train,
                learner.dls.train,
                epoch=learner.epoch,
                first_step=self._train_steps,
                max_epochs=None if is_prelude else learner.n_epoch,
            )
            pass_ = self.pass_
            try:
                return run(*args, **kwargs)
            finally:
                self._train_steps += pass_.steps if pass_ else 0

    def _validation(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.inner_passes(*_NORMAL_FLOW):
            with self.guard():
                loader = argument(args, kwargs, 1, "dl")
                if loader is None:
                    loader = self.trainer.dls[argument(args, kwargs, 0, "ds_idx", 1)]
                self.open_pass("predict" if self.methods[-1] == "get_preds" else "valid", loader)
            return run(*args, **kwargs)

    def _all_batches(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.events_running:
            return run(*args, **kwargs)
        self.begin_fetch()
        result = run(*args, **kwargs)
        self.end_batches()
        return result

    def _one_batch(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.pass_ is None or self.events_running:
            return run(*args, **kwargs)
        self.begin_step()
        self.got_batch(argument(args, kwargs, 1, "b"))
        self._awaits_update = False
        try:
            result = run(*args, **kwargs)
        except _NORMAL_FLOW:
            self.end_batch()
            raise
        self.end_batch(self._awaits_update)
        self.begin_fetch(is_last=argument(args, kwargs, 0, "i") == self.trainer.n_iter - 1)
        return result


class _Unsorted(StandIn):
    def sorted(self, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch.each(self.dispatch.give_back().sorted(*args, **kwargs))


class _Callbacks(Dispatch):
    def plan(self, member: Any, name: str, event: Any) -> tuple[Any, SpanLabel | None]:
        if not any(is_own(member, hook, ("fastai",), ("Callback",)) for hook in (event, "__call__")):
            return member, None
        return member, self.label(name, event, saves_checkpoints=is_a(member, "SaveModelCallback"))


ADAPTER = Fastai
