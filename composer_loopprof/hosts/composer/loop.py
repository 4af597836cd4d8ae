"""Composer's events in, passes, steps and phases out. Its hooks last for one call."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from composer import Event
from composer.loggers import LoggerDestination
from torch.compiler import is_dynamo_compiling

from ...faults import log
from ...phases import PHASES
from ...record.accounts import PHASE, Account
from ...record.call import Call
from ...record.job import loader_facts
from ...record.passes import Pass
from ...record.recorder import Recorder
from ...record.timeline import Span
from ..seams import shadow, timed
from .engine_markers import EngineMarkers

SEAMS = (
    "_iter_dataloader",
    "_spin_dataloaders_to_cur_epoch",
    "_eval_train_metrics",
    "_compute_and_log_metrics",
    "_accumulate_time_across_ranks",
)

# What runs once an event's callbacks are done. After any other event it is `other`.
_PHASE_AFTER = {
    "before_forward": "forward",
    "before_loss": "loss",
    "before_backward": "backward",
    "after_train_batch": "optimizer",
    "eval_before_forward": "forward",
    "eval_after_forward": "metrics",
    "predict_before_forward": "forward",
}
_STEP_ENDS = {"batch_checkpoint": "train", "eval_batch_end": "eval", "predict_batch_end": "predict"}
_PASS_STARTS = {"epoch_start": "train", "eval_start": "eval", "predict_start": "predict"}
_PASS_ENDS = {"epoch_checkpoint": "train", "eval_end": "eval", "predict_end": "predict"}


class _StreamState:
    """The State as a schedule should see it in evaluation and prediction, where `timestamp` stands still."""

    def __init__(self, state: Any, mode: str) -> None:
        self._state, self._mode = state, mode

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, f"{self._mode}_timestamp" if name == "timestamp" else name)


class Loop:
    def __init__(
        self, recorder: Recorder, call: Call, trainer: Any, markers: EngineMarkers, stack: ExitStack
    ) -> None:
        self.call = call
        self._recorder, self._timeline, self._markers = recorder, call.timeline, markers
        self._trainer, self._state = trainer, trainer.state
        self._passes: dict[str, Pass] = {}
        self._span: Span | None = None
        self._events_running = 0
        self._optimizers_running = 0
        self._after = {
            event.value: PHASE[_PHASE_AFTER[event.value]]
            if event.value in _PHASE_AFTER
            else self._gap(event.value)
            for event in Event
        }
        self._after_fetch, self._after_update = self._gap("the fetch"), self._gap("the optimizer")
        self._replay = recorder.accounts.get("gap", "replaying batches")
        self._stack, self._timed_spec = stack, None
        self._hook(stack)

    def _gap(self, after: str) -> Account:
        return self._recorder.accounts.get("gap", f"after {after}")

    def _hook(self, stack: ExitStack) -> None:
        trainer, state, timeline = self._trainer, self._state, self._timeline
        shadow(stack, trainer.engine, "run_event", self._run_event)
        shadow(stack, trainer.engine, "_run_callbacks", self._markers.run_callbacks, trainer.engine)
        shadow(stack, trainer, "_iter_dataloader", self._batches)
        shadow(stack, trainer, "_spin_dataloaders_to_cur_epoch", timed, timeline, self._replay)
        shadow(stack, trainer, "_accumulate_time_across_ranks", self._count_samples)
        shadow(stack, trainer, "_eval_train_metrics", timed, timeline, PHASE["metrics"])
        shadow(stack, trainer, "_compute_and_log_metrics", self._compute_metrics)
        shadow(stack, state.device, "batch_to_device", timed, timeline, PHASE["to_device"])
        shadow(stack, state.device, "tensor_to_device", self._prepare_collective)
        for logger in trainer.logger.destinations:
            if type(logger).log_metrics is not LoggerDestination.log_metrics:
                account = self._recorder.accounts.get(
                    "callback", self._markers.names.of(logger), "log_metrics", "callbacks"
                )
                shadow(stack, logger, "log_metrics", timed, timeline, account)
        for optimizer in state.optimizers:
            shadow(stack, optimizer, "zero_grad", timed, timeline, PHASE["optimizer"])
            if hasattr(
                optimizer, "_optimizer_step_pre_hooks"
            ):  # a wrapper may have skipped Optimizer.__init__
                stack.enter_context(optimizer.register_step_pre_hook(self._optimizer_starts))
                stack.enter_context(optimizer.register_step_post_hook(self._optimizer_ends))

    @contextmanager
    def nested_call(self) -> Iterator[None]:
        """A callback calls `eval()` or `predict()`."""
        saved = (self._passes, self._span, self._events_running)
        outer = self.call.current
        self._passes, self._span, self._events_running = {}, None, 0
        try:
            yield
        finally:
            self._switch(None)
            while self.call.current is not outer and outer in self.call.passes:
                self.call.close_pass(self.call.current, is_complete=False)
            self._passes, self._span, self._events_running = saved

    def _switch(self, account: Account | None) -> None:
        if self._span is not None:
            self._timeline.leave(self._span)
        self._span = None if account is None else self._timeline.enter(account)

    def _run_event(self, run: Callable[[Any], Any], event: Any) -> Any:
        if self._events_running or self._timeline.thread != get_ident():
            return run(event)  # fired by a callback: part of that callback's work, not of the loop
        name = event._value_ if type(event) is Event else Event(event).value
        self._switch(None)
        if name in _PASS_STARTS:
            self._open_pass(_PASS_STARTS[name])
        elif name == "fit_start":
            self.call.name_first_stream(self._state.dataloader_label, self._loader_facts("train"))
        elif name == "fit_end":
            self._close_pass("train")
        self._events_running += 1
        try:
            result = run(event)
            if self._recorder.listeners.active:
                listeners, logger = self._recorder.listeners, self._trainer.logger
                timed(
                    self._timeline,
                    PHASE["profiler"],
                    listeners.call,
                    "run_event",
                    Event(name),
                    self._state,
                    logger,
                )
        finally:
            self._events_running -= 1
        if name in _STEP_ENDS:
            if stream := self._passes.get(_STEP_ENDS[name]):
                self.call.end_step(stream)
        elif name in _PASS_ENDS:
            self._close_pass(_PASS_ENDS[name], unless_running=True)
        else:
            self._span = self._timeline.enter(self._after[name])
        return result

    def _open_pass(self, mode: str) -> None:
        if mode in self._passes and (self._passes[mode].step or self._state.dataloader_label is None):
            return  # a stray event in mid-step
        self._close_pass(mode)
        state, label = self._state, str(self._state.dataloader_label)
        if mode == "train":
            epoch, view, first_step = int(state.timestamp.epoch), state, int(state.timestamp.batch)
        else:
            label = "train_eval" if label == "train" else label
            epoch, view, first_step = self._recorder.pass_counts[label], _StreamState(state, mode), 0
            self._recorder.pass_counts[label] += 1
        self._passes[mode] = self.call.open_pass(label, epoch, view, self._loader_facts(mode), first_step)

    def _loader_facts(self, mode: str) -> dict[str, Any]:
        facts = loader_facts(self._state.dataloader)
        spec = self._trainer._train_data_spec
        if mode == "train" and spec is not None:
            if spec.batch_transforms != spec._default_transforms:
                facts["transforms"] = True
            if spec.microbatch_transforms != spec._default_transforms:
                facts["transforms"] = True
                if spec is not self._timed_spec:  # known only once fit() has looked at its arguments
                    self._timed_spec = spec
                    shadow(self._stack, spec, "microbatch_transforms", timed, self._timeline, PHASE["data"])
        return facts

    def _close_pass(self, mode: str, unless_running: bool = False) -> None:
        stream = self._passes.get(mode)
        if stream is None or (unless_running and stream.step):
            return
        del self._passes[mode]
        self.call.close_pass(stream)
        if stream.steps:
            with self._recorder.faults.guard("logging the timings"):
                self._log(stream)

    def _log(self, stream: Pass) -> None:
        seconds = {phase: time / 1e9 for phase, time in zip(PHASES, stream.totals, strict=True) if time}
        metrics = {f"{phase}_s": time for phase, time in {**seconds, "wall": sum(seconds.values())}.items()}
        if log.isEnabledFor(logging.INFO):
            log.info("loopprof: %s", stream.describe())
        self._trainer.logger.log_metrics(
            {f"loopprof/{stream.name}/{name}": time for name, time in metrics.items()}
        )

    def _batches(self, iterate: Callable[[Any], Iterator[Any]], trainer_mode: Any) -> Iterator[Any]:
        """Wraps the Trainer's generator, which fires BEFORE_DATALOADER, fetches and syncs the ranks."""
        mode, state = trainer_mode.value, self._state
        self._switch(None)
        stream = self._passes.get(mode)
        if stream is None or stream.steps or stream not in self.call.passes:  # a resume has no EPOCH_START
            self._open_pass(mode)
        stream = self._passes[mode]
        stream.first_batch = int(stream.state.timestamp.batch_in_epoch)
        is_replayed = (
            mode == "train" and self._trainer.spin_dataloaders and "train" not in state.dataset_resumption
        )
        replays = stream.first_batch if is_replayed else 0
        length = None if state.dataloader_len is None else int(state.dataloader_len)
        loader, fetches = state.dataloader, 0

        def begin_fetch() -> None:
            if fetches >= replays and fetches != length:
                self.call.begin_step(stream, int(stream.state.timestamp.batch))

        def open_loader() -> Iterator[Any]:
            state._dataloader = loader
            # Before the first step, so that workers are not forked from inside a torch.profiler session.
            iterator = timed(self._timeline, PHASE["data"], iter, loader)
            begin_fetch()
            return _Fetcher(lambda: fetch(iterator))

        def fetch(iterator: Iterator[Any]) -> Any:
            self._switch(PHASE["data"] if fetches >= replays else self._replay)
            try:
                return next(iterator)
            finally:
                self._switch(self._after_fetch if fetches >= replays else self._replay)

        # The generator's first act is iter(state.dataloader), which puts the real loader back.
        state._dataloader = _Opener(open_loader)
        for batch in iterate(trainer_mode):
            if fetches >= replays:
                self._switch(PHASE["data"])  # the batch's transforms
            yield batch
            self._switch(None)
            self.call.end_step(stream)
            fetches += 1
            begin_fetch()
        self._switch(None)
        self._markers.finish_event("event/dataloader")
        self.call.end_step(stream, has_batch=False)
        self.call.end_batches(stream)

    def _prepare_collective(self, move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Evaluation sums the ranks' samples between a batch's transforms and its first event."""
        span, timeline = self._span, self._timeline
        if span is timeline.top and span.account is PHASE["data"] and timeline.thread == get_ident():
            self._switch(self._after_fetch)
        return move(*args, **kwargs)

    def _optimizer_starts(self, *_: object) -> None:
        if not is_dynamo_compiling() and not self._events_running:
            self._optimizers_running += 1  # a subclass's step and its parent's both fire the hooks
            self._switch(PHASE["optimizer"])

    def _optimizer_ends(self, *_: object) -> None:
        if not is_dynamo_compiling() and not self._events_running:
            self._optimizers_running -= 1
            if self._optimizers_running <= 0:
                self._switch(self._after_update)

    def _count_samples(self, count: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The schedulers step next. They cannot be wrapped: their attributes go into checkpoints."""
        self._optimizers_running = 0
        if self._span is not None and self._span.account.kind == "phase":
            self._switch(None)
        counts = count(*args, **kwargs)
        if self._state.schedulers and self.call.current is self._passes.get("train"):
            self._switch(PHASE["optimizer"])
        return counts

    def _compute_metrics(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._events_running:
            self._switch(None)
        return timed(self._timeline, PHASE["metrics"], compute, *args, **kwargs)


class _Opener:
    def __init__(self, open_loader: Callable[[], Iterator[Any]]) -> None:
        self._open_loader = open_loader

    def __iter__(self) -> Iterator[Any]:
        return self._open_loader()


class _Fetcher:
    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __iter__(self) -> "_Fetcher":
        return self

    def __next__(self) -> Any:
        return self._fetch()
