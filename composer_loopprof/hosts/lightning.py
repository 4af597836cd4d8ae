"""Lightning, under the names `lightning` and `pytorch_lightning`.

Its loops give the steps. What happens in them comes from the actions that it reports to `trainer.profiler`.
"""

import re
from collections.abc import Callable, Mapping
from itertools import cycle
from threading import get_ident
from typing import Any

from ..record.labels import PHASE, SpanLabel
from ..record.passes import Pass
from ..record.timeline import Span, Timeline
from .base.adapter import DATA, Adapter
from .base.callbacks import Names, is_a, is_own
from .base.patching import argument
from .base.workload import Workload

_PACKAGES = ("lightning", "pytorch_lightning")
_BASES = ("Callback", "ModelHooks", "DataHooks", "CheckpointHooks", "LightningModule", "LightningDataModule")
_ACTION = re.compile(r"\[(\w+)\](.*)\.(\w+)", re.DOTALL)
# Phases are self time, so `optimizer_step` loses the forward and backward that run inside it.
_PHASES = {
    **dict.fromkeys(("train_dataloader_next", "val_next", "test_next", "predict_next"), "data"),
    **dict.fromkeys(("training_step", "validation_step", "test_step", "predict_step"), "forward"),
    **dict.fromkeys(("optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"), "optimizer"),
    "batch_to_device": "to_device",
    "save_checkpoint": "checkpoint",
}
_COVERED = ("run_training_epoch", "run_training_batch", "transfer_batch_to_device")
_STREAMS = {"validate": "val", "sanity_check": "sanity_check", "test": "test", "predict": "predict"}


class Lightning(Adapter):
    NAME = "Lightning"
    CALLS = ("_run",)  # inside the launcher, and so in the process that trains
    REQUIRES = (
        "profiler.profile",
        "strategy.setup",
        "strategy.backward",
        "fit_loop.advance",
        "fit_loop.setup_data",
        "fit_loop.epoch_loop.on_run_start",
        "fit_loop.epoch_loop.on_advance_end",
        "fit_loop.epoch_loop._batches_that_stepped",
        "fit_loop.epoch_loop.val_loop._evaluation_step",
        "fit_loop.epoch_loop.val_loop._combined_loader",
        "fit_loop.epoch_loop.val_loop.on_run_end",
        "predict_loop._predict_step",
        "_logger_connector.update_eval_epoch_metrics",
        "_logger_connector.on_epoch_end",
    )

    def check(self) -> None:
        if getattr(self.trainer.strategy.launcher, "_start_method", "fork") != "fork":
            raise ValueError(
                "a spawn strategy trains on copies of the Trainer that have no profiler; use strategy='ddp'"
            )

    def workload(self) -> Workload:
        trainer = self.trainer
        optimizer, *others = trainer.optimizers or [None]
        return Workload(trainer.lightning_module, optimizer, trainer.strategy.root_device, tuple(others))

    def hook(self, method: str, kwargs: dict[str, Any]) -> None:
        self.patch(self.trainer.strategy, "setup", self._set_up)

    def _set_up(self, set_up: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only after this are the rank and the device known."""
        result = set_up(*args, **kwargs)
        trainer, is_fit = self.trainer, self.trainer.state.fn == "fit"
        if self.recording is None:
            with self.guard():
                self._max_steps = trainer.max_steps
                if is_fit and trainer.ckpt_path:  # the loops' progress is restored only later
                    self.start(self.stream or "train", resumed=True)
                else:
                    self.start(self.stream or "train" if is_fit else None)
                self._hook_loops()
                self._hook_actions()
        return result

    def _hook_loops(self) -> None:
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        self.time(fit_loop, "setup_data", PHASE["data"])
        self.time(fit_loop.epoch_loop, "on_run_start", PHASE["data"])  # both start the loader's workers
        for computes_and_syncs in ("update_eval_epoch_metrics", "on_epoch_end"):
            self.time(trainer._logger_connector, computes_and_syncs, PHASE["metrics"])
        self.patch(fit_loop, "advance", self._epoch)
        self.patch(fit_loop.epoch_loop, "advance", self._batch)
        self.patch(fit_loop.epoch_loop, "on_advance_end", self._after_batch)
        for loop in (fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._hook_evaluation(loop, "_evaluation_step")
        self._hook_evaluation(trainer.predict_loop, "_predict_step")

    def _hook_evaluation(self, loop: Any, step: str) -> None:
        self.patch(loop, "reset", self._reset, loop)
        self.patch(loop, "run", self._evaluation)
        self.patch(loop, "on_run_start", self._evaluation_starts)
        self.patch(loop, step, self._evaluation_step, loop)
        self.patch(loop, "on_run_end", self._evaluation_ends)

    def _hook_actions(self) -> None:
        trainer, theirs = self.trainer, self.trainer.profiler
        self._actions = _Actions(self)
        self.patch(theirs, "start", self._start_action)
        self.patch(theirs, "stop", self._stop_action)
        # Manual optimization reports no action for this.
        self.time(trainer.strategy, "backward", PHASE["backward"])
        self.patch(trainer.strategy, "batch_to_device", self._batch_to_device)
        names = Names()
        names.update(trainer.loggers)
        for logger in trainer.loggers:
            self.time_callback(logger, names[logger], "log_metrics")

    def log_pass(self, pass_: Pass) -> None:
        """Goes past the Trainer, which would sync the ranks and add to the job's own metrics."""
        trainer = self.trainer
        if trainer.is_global_zero and not trainer.sanity_checking:
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers:
                logger.log_metrics(pass_.metrics(), step=step)

    def _batch_to_device(self, move: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.got_batch(argument(args, kwargs, 0, "batch"))
        return move(*args, **kwargs)

    def _start_action(self, start: Callable[[str], Any], action_name: str) -> None:
        start(action_name)
        self._actions.timer(action_name).start()

    def _stop_action(self, stop: Callable[[str], Any], action_name: str) -> None:
        self._actions.timer(action_name).finish()
        stop(action_name)

    def _epoch(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        with self.inner_passes(StopIteration):
            with self.guard():
                self._actions.timers.clear()  # the callbacks may have changed
                each = trainer.accumulate_grad_batches
                # global_step counts each optimizer's steps, so it is ours only with one.
                automatic = trainer.lightning_module.automatic_optimization
                # The tuner sets its own max_steps for trials, and the real training follows those.
                is_trial = trainer.max_steps != self._max_steps
                self.open_pass(
                    self.stream or "train",
                    trainer.train_dataloader,
                    length=_count(trainer.num_training_batches, each),
                    epoch=trainer.current_epoch,
                    first_step=trainer.global_step if automatic else loop._batches_that_stepped,
                    first_batch=loop.batch_progress.current.processed // each if loop.restarting else 0,
                    max_steps=None if is_trial else trainer.max_steps,
                    max_epochs=None if is_trial else trainer.max_epochs,
                )
            return run(*args, **kwargs)

    def _batch(self, advance: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.pass_ is None:
            return advance(*args, **kwargs)
        progress = self.trainer.fit_loop.epoch_loop.batch_progress.total
        before = progress.ready
        self.begin_step()
        try:
            result = advance(*args, **kwargs)
        except StopIteration:  # the loader is empty, or a hook has ended the epoch
            if progress.ready == before:
                self.end_batches()
            raise
        if progress.ready == before:  # a resumed run first repeats its validation
            self.cut_step_short()
        return result

    def _after_batch(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loop = self.trainer.fit_loop.epoch_loop
        before = loop._batches_that_stepped
        result = run(*args, **kwargs)
        self.end_batch(awaits_update=loop._batches_that_stepped == before)
        return result

    def _evaluation(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.inner_passes():
            return run(*args, **kwargs)

    def _reset(self, loop: Any, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It starts the first loader's workers."""
        self._open_loader(loop, 0)
        self.switch(DATA)
        result = reset(*args, **kwargs)
        self.switch(None)
        return result

    def _open_loader(self, loop: Any, index: int) -> None:
        self._loader_index = index
        with self.guard():
            combined, name = loop._combined_loader, _STREAMS[self.trainer.state.stage.value]
            loaders, given = combined.flattened, combined.iterables
            self._loader_count = len(loaders) if combined._mode == "sequential" else 1
            if self._loader_count > 1:
                is_named = isinstance(given, Mapping) and len(given) == len(loaders)
                name = f"{name}_{list(given)[index] if is_named else index}"
            batches = loop.max_batches[index] if self._loader_count > 1 else max(loop.max_batches)
            self.open_pass(name, loaders[index], length=_count(batches))

    def _evaluation_starts(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        self._begin_next_step()
        return result

    def _begin_next_step(self) -> None:
        """Only the fetch that Lightning reports is `data`: an epoch's metrics follow its last batch."""
        if self.pass_ and not self.pass_.is_used_up:
            self.begin_step()

    def _evaluation_step(self, loop: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        index = argument(args, kwargs, 2, "dataloader_idx", 0)
        if self.pass_ and index != self._loader_index:  # a loader of unknown length has ended
            self.end_batches()
            self._open_loader(loop, index)
        if self.pass_ is None:
            return run(*args, **kwargs)
        self.begin_step()
        result = run(*args, **kwargs)
        self.end_batch()
        if self.pass_.is_used_up and self._loader_index + 1 < self._loader_count:
            self._open_loader(loop, self._loader_index + 1)
        self._begin_next_step()
        return result

    def _evaluation_ends(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.end_batches()
        return run(*args, **kwargs)


def _count(batches: float, each: int = 1) -> int | None:
    return None if batches == float("inf") else -(-int(batches) // each)


class _Timer:
    """Times the runs of one action, which take its labels in turn. A run with the label None is not timed."""

    def __init__(self, timeline: Timeline, labels: list[SpanLabel | None]) -> None:
        self._timeline, self._labels = timeline, cycle(labels or [None])
        self._open: list[Span | None] = []

    def start(self) -> None:
        if self._timeline.thread == get_ident():
            label = next(self._labels)
            self._open.append(None if label is None else self._timeline.enter(label))

    def finish(self) -> None:
        if self._timeline.thread == get_ident() and self._open and (span := self._open.pop()):
            self._timeline.leave(span)


class _Actions:
    """A timer for each of the names that Lightning reports."""

    def __init__(self, adapter: Lightning) -> None:
        self._adapter, self._names = adapter, Names()
        self.timers: dict[str, _Timer] = {}

    def timer(self, action_name: str) -> Any:
        if action_name not in self.timers:
            match = _ACTION.fullmatch(action_name)
            if not match and action_name not in (*_PHASES, *_COVERED):  # the user's own
                return self._adapter.profiler.marker(action_name)
            labels: list[SpanLabel | None] = []
            with self._adapter.faults.guard("timing a Lightning hook"):
                labels = self._labels(*(match.groups() if match else ("", "", action_name)))
            self.timers[action_name] = _Timer(self._adapter.timeline, labels)
        return self.timers[action_name]

    def _labels(self, kind: str, owner: str, hook: str) -> list[SpanLabel | None]:
        """Callbacks of one class report under one name, in their order, so an action has a label for each."""
        trainer, labels = self._adapter.trainer, self._adapter.labels
        if kind != "Callback" and hook in _PHASES:
            return [PHASE[_PHASES[hook]]]
        module = {"LightningModule": trainer.lightning_module, "LightningDataModule": trainer.datamodule}
        if kind == "Callback":
            members = [callback for callback in trainer.callbacks if str(callback.state_key) == owner]
        else:
            members = [module[kind]] if kind in module and hook not in _COVERED else []
        self._names.update([*trainer.callbacks, *module.values()])
        return [
            labels.get("callback", self._names[member], hook, _phase_of(member))
            if is_own(member, hook, _PACKAGES, _BASES)
            else None
            for member in members
        ]


def _phase_of(member: Any) -> str:
    return "checkpoint" if is_a(member, "Checkpoint") else "callbacks"


ADAPTER = Lightning
