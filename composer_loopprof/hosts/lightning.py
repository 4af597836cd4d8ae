"""Lightning, under the names `lightning` and `pytorch_lightning`.

Its loops give the steps. What happens in them comes from the actions that it reports to `trainer.profiler`.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import cycle
from threading import get_ident
from typing import Any

from ..record.accounts import PHASE, Account
from ..record.timeline import Span, Timeline
from .adapter import Adapter
from .callbacks import Names, is_a, is_own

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
    SEAMS = (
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

    def attach(self, stack: ExitStack) -> None:
        if getattr(self.host.strategy.launcher, "_start_method", "fork") != "fork":
            raise ValueError(
                "a spawn strategy trains on copies of the Trainer that have no profiler; use strategy='ddp'"
            )
        super().attach(stack)

    def hook(self, method: str) -> None:
        self.shadow(self.host.strategy, "setup", self._set_up)

    def _set_up(self, set_up: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only after this are the rank and the device known."""
        result = set_up(*args, **kwargs)
        trainer, is_fit = self.host, self.host.state.fn == "fit"
        if self.call is None:
            with self.faults.guard("hooking into Lightning"):
                name, resumed = (self.stream or "train", bool(trainer.ckpt_path)) if is_fit else (None, False)
                self.start(name, resumed=resumed, device=trainer.strategy.root_device)
                self._hook_loops()
                self._hook_actions()
        return result

    def _hook_loops(self) -> None:
        trainer, fit_loop = self.host, self.host.fit_loop
        self.time(fit_loop, "setup_data", "data")
        self.time(fit_loop.epoch_loop, "on_run_start", "data")  # both start the loader's workers
        for computes_and_syncs in ("update_eval_epoch_metrics", "on_epoch_end"):
            self.time(trainer._logger_connector, computes_and_syncs, "metrics")
        self.shadow(fit_loop, "advance", self._epoch)
        self.shadow(fit_loop.epoch_loop, "advance", self._batch)
        self.shadow(fit_loop.epoch_loop, "on_advance_end", self._after_batch)
        for loop in (fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._hook_evaluation(loop, "_evaluation_step")
        self._hook_evaluation(trainer.predict_loop, "_predict_step")

    def _hook_evaluation(self, loop: Any, step: str) -> None:
        self.shadow(loop, "reset", self._reset, loop)
        self.shadow(loop, "run", self._evaluation)
        self.shadow(loop, "on_run_start", self._evaluation_starts)
        self.shadow(loop, step, self._evaluation_step, loop)
        self.shadow(loop, "on_run_end", self._evaluation_ends)

    def _hook_actions(self) -> None:
        trainer, theirs = self.host, self.host.profiler
        self._actions = _Actions(self)
        self.shadow(theirs, "start", self._start_action)
        self.shadow(theirs, "stop", self._stop_action)
        if type(theirs).__name__ == "PassThroughProfiler":  # its `profile` only calls those two, slowly
            self.shadow(theirs, "profile", self._actions.profile)
        self.time(trainer.strategy, "backward", "backward")  # manual optimization reports no action for it
        names = Names()
        names.update(trainer.loggers)
        for logger in trainer.loggers:
            self.time_callback(logger, names[logger], "log_metrics")

    def _start_action(self, start: Callable[[str], Any], action_name: str) -> None:
        start(action_name)
        self._actions[action_name].__enter__()

    def _stop_action(self, stop: Callable[[str], Any], action_name: str) -> None:
        self._actions[action_name].__exit__(None, None, None)
        stop(action_name)

    def _epoch(self, run: Callable[[], Any]) -> Any:
        trainer, loop = self.host, self.host.fit_loop.epoch_loop
        with self.inner_laps(StopIteration):
            with self.faults.guard("hooking into Lightning"):
                self._actions.clear()
                each = trainer.accumulate_grad_batches
                # global_step counts each optimizer's steps, so it is ours only with one.
                automatic = trainer.lightning_module.automatic_optimization
                self.open_lap(
                    self.stream or "train",
                    trainer.train_dataloader,
                    length=_count(trainer.num_training_batches, each),
                    epoch=trainer.current_epoch,
                    first_step=trainer.global_step if automatic else loop._batches_that_stepped,
                    first_batch=loop.batch_progress.current.processed // each if loop.restarting else 0,
                )
            return run()

    def _batch(self, advance: Callable[..., Any], data_fetcher: Any) -> Any:
        if (lap := self.lap) is None:
            return advance(data_fetcher)
        progress = self.host.fit_loop.epoch_loop.batch_progress.total
        before = progress.ready
        lap.begin_step()
        try:
            result = advance(data_fetcher)
        except StopIteration:  # the loader is empty, or a hook has ended the epoch
            if progress.ready == before:
                lap.end_batches()
            raise
        if progress.ready == before:  # a resumed run first repeats its validation
            lap.cut_short()
        return result

    def _after_batch(self, run: Callable[..., Any], data_fetcher: Any) -> Any:
        loop = self.host.fit_loop.epoch_loop
        before = loop._batches_that_stepped
        result = run(data_fetcher)
        if self.lap:
            self.lap.end_batch(awaits_update=loop._batches_that_stepped == before)
        return result

    def _evaluation(self, run: Callable[[], Any]) -> Any:
        with self.inner_laps():
            return run()

    def _reset(self, loop: Any, reset: Callable[[], Any]) -> Any:
        """It starts the first loader's workers."""
        self._open_loader(loop, 0)
        if self.lap:
            self.lap.switch(PHASE["data"])
        result = reset()
        if self.lap:
            self.lap.switch(None)
        return result

    def _open_loader(self, loop: Any, index: int) -> None:
        self._loader_index = index
        with self.faults.guard("hooking into Lightning"):
            combined, name = loop._combined_loader, _STREAMS[self.host.state.stage.value]
            loaders, given = combined.flattened, combined.iterables
            self._loader_count = len(loaders) if combined._mode == "sequential" else 1
            if self._loader_count > 1:
                is_named = isinstance(given, Mapping) and len(given) == len(loaders)
                name = f"{name}_{list(given)[index] if is_named else index}"
            batches = loop.max_batches[index] if self._loader_count > 1 else max(loop.max_batches)
            self.open_lap(name, loaders[index], length=_count(batches))

    def _evaluation_starts(self, run: Callable[[], Any]) -> Any:
        result = run()
        self._begin_next_step()
        return result

    def _begin_next_step(self) -> None:
        """Only the fetch that Lightning reports is `data`: an epoch's metrics follow its last batch."""
        if self.lap and not self.lap.is_used_up:
            self.lap.begin_step()

    def _evaluation_step(self, loop: Any, run: Callable[..., Any], /, *args: Any) -> Any:
        if self.lap and (index := args[2]) != self._loader_index:  # a loader of unknown length has ended
            self.lap.end_batches()
            self._open_loader(loop, index)
        if self.lap is None:
            return run(*args)
        self.lap.begin_step()
        result = run(*args)
        self.lap.end_batch()
        if self.lap.is_used_up and self._loader_index + 1 < self._loader_count:
            self._open_loader(loop, self._loader_index + 1)
        self._begin_next_step()
        return result

    def _evaluation_ends(self, run: Callable[[], Any]) -> Any:
        if self.lap:
            self.lap.end_batches()
        return run()


def _count(batches: float, each: int = 1) -> int | None:
    return None if batches == float("inf") else -(-int(batches) // each)


class _Action:
    """Callbacks of one class report under one name, in their order. None stands for one that is not timed."""

    def __init__(self, timeline: Timeline, accounts: list[Account | None]) -> None:
        self._timeline, self._accounts = timeline, cycle(accounts)
        self._open: list[Span | None] = []

    def __enter__(self) -> None:
        if self._timeline.thread == get_ident():
            account = next(self._accounts)
            self._open.append(None if account is None else self._timeline.enter(account))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._timeline.thread == get_ident() and self._open and (span := self._open.pop()):
            self._timeline.leave(span)


class _Ignored:
    """Most actions are hooks that do nothing. `str.format` takes any arguments, and is written in C."""

    __enter__ = __exit__ = "".format


class _Actions(dict[str, Any]):
    """A context manager for each of the names that Lightning reports."""

    def __init__(self, adapter: Lightning) -> None:
        self._adapter, self._names = adapter, Names()

    def profile(self, original: Any, action_name: str) -> Any:
        return self[action_name]

    def __missing__(self, action: str) -> Any:
        adapter, context = self._adapter, _Ignored()
        with adapter.faults.guard("timing a Lightning hook"):
            match = _ACTION.fullmatch(action)
            kind, owner, hook = match.groups() if match else ("", "", action)
            if not match and hook not in (*_PHASES, *_COVERED):  # the user's own
                context = adapter.driver.profiler.marker(action)
            elif any(accounts := self._accounts(kind, owner, hook)):
                context = _Action(adapter.timeline, accounts)  # type: ignore[assignment]
        self[action] = context
        return context

    def _accounts(self, kind: str, owner: str, hook: str) -> list[Account | None]:
        trainer, accounts = self._adapter.host, self._adapter.driver.recorder.accounts
        if kind != "Callback" and hook in _PHASES:
            return [PHASE[_PHASES[hook]]]
        module = {"LightningModule": trainer.lightning_module, "LightningDataModule": trainer.datamodule}
        if kind == "Callback":
            members = [callback for callback in trainer.callbacks if str(callback.state_key) == owner]
        else:
            members = [module[kind]] if kind in module and hook not in _COVERED else []
        self._names.update([*trainer.callbacks, *module.values()])
        return [
            accounts.get("callback", self._names[member], hook, _phase_of(member))
            if is_own(member, hook, _PACKAGES, _BASES)
            else None
            for member in members
        ]


def _phase_of(member: Any) -> str:
    return "checkpoint" if is_a(member, "Checkpoint") else "callbacks"


ADAPTER = Lightning
