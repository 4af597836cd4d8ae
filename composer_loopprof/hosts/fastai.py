"""fastai. We are not among the Learner's callbacks, so their order cannot change what lies inside what."""

from collections.abc import Callable
from typing import Any

from fastai.callback import core

from ..record.accounts import PHASE, Account
from .adapter import Adapter
from .callbacks import Dispatch, StandIn, is_a, is_own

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
    SEAMS = (
        "_call_one",
        "_do_epoch_train",
        "_do_epoch_validate",
        "all_batches",
        "one_batch",
        "_set_device",
        "cbs.sorted",
    )

    def hook(self, method: str) -> None:
        if method == "predict":  # one item, often served in a loop: a recording would cost more than the call
            return
        learner, recorder = self.host, self.driver.recorder
        self._callbacks = _Callbacks(recorder, learner, "cbs", _Unsorted)
        self._after = {event: PHASE[phase] for event, phase in _PHASE_AFTER.items()}
        self._after["after_step"] = recorder.accounts.get("marker", "zero_grad", phase="optimizer")
        self._train, self._train_steps = self.stream or "train", 0
        self._awaits_update = False
        self.start(self._train if method == "fit" else None)
        self.shadow(learner, "_call_one", self._call_one)
        self.shadow(learner, "_do_epoch_train", self._train_epoch)
        self.shadow(learner, "_do_epoch_validate", self._validation)
        self.shadow(learner, "all_batches", self._all_batches)
        self.shadow(learner, "one_batch", self._one_batch)
        self.time(learner, "_set_device", "to_device")

    def _call_one(self, dispatch: Callable[..., Any], event_name: str) -> None:
        if not self.is_recording:
            return dispatch(event_name)
        if (lap := self.lap) is None:
            return self._callbacks.run(event_name, dispatch, (event_name,), {})
        if is_loops := not lap.events_running:
            lap.switch(None)
            if event_name in ("before_step", "after_step"):  # GradientAccumulation cancels in between
                self._awaits_update = event_name == "before_step"
        lap.events_running += 1
        try:
            self._callbacks.run(event_name, dispatch, (event_name,), {})
        finally:
            lap.events_running -= 1
        if is_loops:
            lap.switch(self._after.get(event_name))

    def _train_epoch(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        learner = self.host
        with self.inner_laps(*_NORMAL_FLOW):
            self.open_lap(self._train, learner.dls.train, epoch=learner.epoch, first_step=self._train_steps)
            lap = self.lap
            try:
                return run(*args, **kwargs)
            finally:
                self._train_steps += lap.stream.steps if lap else 0

    def _validation(self, run: Callable[..., Any], /, ds_idx: int = 1, dl: Any = None) -> Any:
        with self.inner_laps(*_NORMAL_FLOW):
            name = "predict" if self.methods[-1] == "get_preds" else "valid"
            self.open_lap(name, self.host.dls[ds_idx] if dl is None else dl)
            return run(ds_idx, dl)

    def _all_batches(self, run: Callable[[], Any]) -> Any:
        if (lap := self.lap) is None or lap.events_running:
            return run()
        lap.begin_fetch()
        result = run()
        lap.end_batches()
        return result

    def _one_batch(self, run: Callable[..., Any], i: int, b: Any) -> Any:
        if (lap := self.lap) is None or lap.events_running:
            return run(i, b)
        lap.begin_step()
        self._awaits_update = False
        try:
            result = run(i, b)
        except _NORMAL_FLOW:
            lap.end_batch()
            raise
        lap.end_batch(self._awaits_update)
        lap.begin_fetch(is_last=i + 1 == self.host.n_iter)
        return result


class _Unsorted(StandIn):
    def sorted(self, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch.each(self.dispatch.give_back().sorted(*args, **kwargs))


class _Callbacks(Dispatch):
    def plan(self, member: Any, name: str, event: Any) -> tuple[Any, Account | None]:
        if not any(is_own(member, hook, ("fastai",), ("Callback",)) for hook in (event, "__call__")):
            return member, None
        return member, self.account(name, event, saves_checkpoints=is_a(member, "SaveModelCallback"))


ADAPTER = Fastai
