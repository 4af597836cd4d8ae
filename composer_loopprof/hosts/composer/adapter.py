"""Composer's events in, passes, steps and phases out."""

import functools
import logging
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import repeat
from typing import Any

import torch
from composer import Engine, Event, TimeUnit
from composer.loggers import LoggerDestination
from torch.compiler import is_dynamo_compiling

from ...faults import log
from ...record.labels import PHASE, SpanLabel
from ...record.passes import Pass
from ...record.signals import keeping_signals
from ...tracing.listeners import Listeners
from ..base.adapter import DATA, Adapter, adapter_on
from ..base.patching import Handle, argument, require, timed
from ..base.workload import Workload
from .binding import answering, bracketed_class
from .engine_markers import EngineMarkers
from .uploads import upload

# torch's names for Composer's devices, where they differ.
_DEVICE_TYPES = {"gpu": "cuda", "tpu": "xla", "neuron": "xla"}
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


class Composer(Adapter):
    """Holds its Trainer only during a call, because Composer closes its callbacks when that is freed."""

    NAME = "Composer"
    CALLS = ("fit", "eval", "predict", "close")
    REQUIRES = (
        "state.profiler",
        "state._dataloader",
        "_iter_dataloader",
        "_spin_dataloaders_to_cur_epoch",
        "_eval_train_metrics",
        "_compute_and_log_metrics",
        "_accumulate_time_across_ranks",
    )
    _is_being_built = False

    # Binding

    def join_while_built(self) -> None:
        """Attaches from inside `Trainer(profiler=...)`."""
        self._is_being_built = True
        self.attach()

    def attach(self, stream: str | None = None, model: Any = None, optimizer: Any = None) -> Handle:
        if any(given is not None for given in (stream, model, optimizer)):
            raise ValueError("Composer knows its own streams, model and optimizer; leave these out")
        handle = super().attach()
        self.trainer = None
        return handle

    def check(self) -> None:
        require(Engine, "_run_callbacks", "_debug_log", "_assert_dataloader_and_duration_set")
        require(Engine, "_run_algorithms", "_run_nonlogger_callbacks", "_run_loggers")
        if self._is_being_built:
            return
        earlier = adapter_on(self.trainer)
        if self.trainer.state.profiler is not None and not (earlier and earlier.is_automatic):
            raise ValueError(
                "this Trainer has a profiler already; give it one only, as Trainer(profiler=...)"
            )
        if self.profiler.remote_filenames:
            raise ValueError("to upload traces through Composer, pass the profiler as Trainer(profiler=...)")

    def bind(self, stack: ExitStack) -> None:
        trainer = self.trainer
        plain: Any = type(trainer)
        self._state = state = trainer.state
        self._trainer, self._listeners = weakref.ref(trainer), self.recorder.listeners
        self._setup_events = [(Event.INIT, Event.BEFORE_LOAD), (Event.AFTER_LOAD,)]
        self._close_handlers: Callable[[], object] = lambda: None
        self._markers = answering[id(state)] = EngineMarkers(self.recorder, state, self._set_up_handlers)
        self._passes: dict[str, Pass] = {}  # the open ones by mode, outermost first
        trainer.__class__ = bracketed_class(plain, self.CALLS)
        state.profiler, self.profiler.state = self.profiler, state
        stack.callback(self._unbind, plain)
        while self._setup_events and not self._is_being_built:
            self._set_up_handlers()

    def _unbind(self, plain: type) -> None:
        self._close_handlers()
        self._state.profiler = None
        answering.pop(id(self._state), None)
        if self.profiler.state is self._state:
            self.profiler.state = None
        if trainer := self._trainer():
            trainer.__class__ = plain

    def _set_up_handlers(self) -> None:
        """Gives the trace handlers the events before a checkpoint's loading; the next time, those after."""
        trainer: Any = self._trainer()
        for event in self._setup_events.pop(0) if self._setup_events else ():
            if event is Event.INIT:
                self._listeners.use(self.settings.handlers)
                self._close_handlers = weakref.finalize(
                    trainer, _close, self._listeners, self._state, trainer.logger
                )
            self._listeners.notify("run_event", event, self._state, trainer.logger)

    def run_on(self, trainer: Any, method: str, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs one of the Trainer's CALLS, which may come from a callback inside another."""
        if method == "close":
            self._close_handlers()
            return original(*args, **kwargs)
        outer = self.trainer, self._passes
        self.trainer, self._passes = trainer, {}
        stretch = self.pass_.stretch if self.pass_ else None
        try:
            if self.pass_:
                self.pass_.stretch = None  # it goes on around this call
            with self.inner_passes():
                return self.run_call(method, original, *args, **kwargs)
        finally:
            self.trainer, self._passes = outer
            if self.pass_:
                self.pass_.switch(None)
                self.pass_.stretch = stretch

    # One call

    def workload(self) -> Workload:
        state = self._state
        device = torch.device(_DEVICE_TYPES.get(state.device.name, state.device.name))
        size = state.device_train_microbatch_size
        microbatch = size if isinstance(size, int) else None
        return Workload(state.model, next(iter(state.optimizers), None), device, microbatch=microbatch)

    def hook(self, method: str, kwargs: dict[str, Any]) -> None:
        trainer, state = self.trainer, self._state
        if trainer.python_log_level and log.level == logging.NOTSET:
            log.setLevel(trainer.python_log_level.upper())
        self.record(
            "train" if method == "fit" else None,
            run_name=state.run_name,
            resumed=int(state.timestamp.batch) > 0,
            first_step=int(state.timestamp.batch),
            timestamp=lambda: state.timestamp,
            upload=functools.partial(upload, trainer.logger, state),
            collectives_in_other=True,
            owner=state,
        )
        if self.recording is None:
            return
        self._markers.begin_recording(self.recording)
        self.stack.callback(self._markers.end_call)
        self._optimizers_running, self._timed_spec = 0, None
        self._after = {
            event.value: self._gap(event.value) for event in Event if event.value not in _PHASE_AFTER
        }
        self._after |= {event: PHASE[phase] for event, phase in _PHASE_AFTER.items()}
        self._after_fetch, self._after_update = self._gap("the fetch"), self._gap("the optimizer")
        if kwargs.get("device_train_microbatch_size") == "auto":
            state.profiler = None  # fit() would refuse any profiler; it is back for the first event
            self.stack.callback(setattr, state, "profiler", self.profiler)
        self._patch_trainer()

    def _gap(self, after: str) -> SpanLabel:
        return self.labels.get("gap", f"after {after}")

    def _patch_trainer(self) -> None:
        trainer, state = self.trainer, self._state
        self.patch(trainer.engine, "run_event", self._run_event)
        self.patch(trainer.engine, "_run_callbacks", self._markers.run_callbacks, trainer.engine)
        self.patch(trainer, "_iter_dataloader", self._batches)
        self.patch(trainer, "_accumulate_time_across_ranks", self._count_samples)
        self.patch(trainer, "_compute_and_log_metrics", self._compute_metrics)
        self.patch(state.device, "tensor_to_device", self._prepare_collective)
        self.time(trainer, "_spin_dataloaders_to_cur_epoch", self.replay)
        self.time(trainer, "_eval_train_metrics", PHASE["metrics"])
        self.time(state.device, "batch_to_device", PHASE["to_device"])
        for logger in trainer.logger.destinations:
            if type(logger).log_metrics is not LoggerDestination.log_metrics:
                self.time_callback(logger, self._markers.name_of(logger), "log_metrics")
        for optimizer in state.optimizers:
            self.time(optimizer, "zero_grad", PHASE["optimizer"])
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # a wrapper may skip Optimizer.__init__
                self.stack.enter_context(optimizer.register_step_pre_hook(self._optimizer_starts))
                self.stack.enter_context(optimizer.register_step_post_hook(self._optimizer_ends))

    def switch(self, label: SpanLabel | None) -> None:
        """Switches the innermost pass: Composer fires events outside its own passes too."""
        if self.recording:
            self.recording.current.switch(label)

    def _run_event(self, run: Callable[[Any], Any], event: Any) -> Any:
        if self.events_running or not self.is_recording:
            return run(event)  # fired by a callback: part of that callback's work, not of the loop
        assert self.recording
        event = Event(event)
        name = event.value
        self.switch(None)
        if name in _PASS_STARTS:
            self._open_pass(_PASS_STARTS[name])
        elif name == "fit_start":
            self._state.profiler = self.profiler
            self.recording.name_first_stream(self._state.dataloader_label, {})
        elif name == "fit_end":
            self._close_pass("train")
        self.events_running += 1
        try:
            result = self._markers.run_event(self.trainer.engine, run, event)
            if self._listeners.active:
                arguments = ("run_event", event, self._state, self.trainer.logger)
                timed(self.timeline, PHASE["profiler"], self._listeners.notify, *arguments)
        finally:
            self.events_running -= 1
        if name in _STEP_ENDS:
            if pass_ := self._passes.get(_STEP_ENDS[name]):
                self.recording.end_step(pass_)
                if name == "batch_checkpoint":
                    self._estimate_end(pass_)
        elif name in _PASS_ENDS:
            self._close_pass(_PASS_ENDS[name], unless_in_step=True)
        else:
            self.switch(self._after[name])
        return result

    def _open_pass(self, mode: str) -> None:
        if mode in self._passes and (self._passes[mode].step or self._state.dataloader_label is None):
            return  # a stray event in mid-step
        self._close_pass(mode)
        state, stream = self._state, str(self._state.dataloader_label)
        if mode == "train":
            end = state.max_duration
            pass_ = self.new_pass(
                stream,
                state.dataloader,
                length=None if state.dataloader_len is None else int(state.dataloader_len),
                max_steps=end.value if end is not None and end.unit is TimeUnit.BATCH else None,
                max_epochs=end.value if end is not None and end.unit is TimeUnit.EPOCH else None,
                epoch=int(state.timestamp.epoch),
                first_step=int(state.timestamp.batch),
                first_batch=int(state.timestamp.batch_in_epoch),
                state=state,
                facts=self._transforms(),
            )
        else:
            stream = "train_eval" if stream == "train" else stream
            pass_ = self.new_pass(stream, state.dataloader, state=_StreamState(state, mode))
        self.pass_ = self._passes[mode] = pass_

    def _estimate_end(self, pass_: Pass) -> None:
        """Turns a `max_duration` in samples or tokens into steps, by the batches so far."""
        end, now = self._state.max_duration, self._state.timestamp
        if (
            end is not None
            and end.unit in (TimeUnit.SAMPLE, TimeUnit.TOKEN)
            and (done := int(now.get(end.unit)))
        ):
            pass_.planned_steps = math.ceil(int(now.batch) * end.value / done) - pass_.first_step

    def _transforms(self) -> dict[str, Any]:
        """Times the DataSpec's transforms, which are known only once fit() has looked at its arguments."""
        spec = self.trainer._train_data_spec
        if spec is None or spec.batch_transforms == spec.microbatch_transforms == spec._default_transforms:
            return {}
        if spec.microbatch_transforms != spec._default_transforms and spec is not self._timed_spec:
            self._timed_spec = spec
            self.time(spec, "microbatch_transforms", DATA)
        return {"transforms": True}

    def _close_pass(self, mode: str, unless_in_step: bool = False) -> None:
        pass_ = self._passes.get(mode)
        if pass_ is None or self.recording is None or (unless_in_step and pass_.step):
            return
        self.pass_ = self._passes.pop(mode)
        self.close_pass()
        self.pass_ = next(reversed(self._passes.values()), None)

    def log_pass(self, pass_: Pass) -> None:
        if log.isEnabledFor(logging.INFO):
            log.info("loopprof: %s", pass_.describe())
        self.trainer.logger.log_metrics(pass_.metrics())

    def _batches(self, iterate: Callable[[Any], Iterator[Any]], trainer_mode: Any) -> Iterator[Any]:
        """Wraps the Trainer's generator, which fires BEFORE_DATALOADER, fetches and syncs the ranks."""
        mode, state, recording = trainer_mode.value, self._state, self.recording
        assert recording
        self.switch(None)
        pass_ = self._passes.get(mode)
        if pass_ is None or pass_.steps or pass_ not in recording.passes:  # a resume has no EPOCH_START
            self._open_pass(mode)
        pass_ = self._passes[mode]
        is_replayed = (
            mode == "train" and self.trainer.spin_dataloaders and "train" not in state.dataset_resumption
        )
        replays = pass_.first_batch if is_replayed else 0
        length = None if state.dataloader_len is None else int(state.dataloader_len)
        loader, fetches = state.dataloader, 0

        def begin_fetch() -> None:
            if fetches >= replays and fetches != length:
                recording.begin_step(pass_)

        def open_loader() -> Iterator[Any]:
            state._dataloader = loader
            # Before the first step, so that workers are not forked from inside a torch.profiler session.
            iterator = timed(self.timeline, DATA, iter, loader)
            begin_fetch()
            return map(fetch, repeat(iterator))  # it ends when `fetch` raises StopIteration

        def fetch(iterator: Iterator[Any]) -> Any:
            self.switch(DATA if fetches >= replays else self.replay)
            try:
                return next(iterator)
            finally:
                self.switch(self._after_fetch if fetches >= replays else self.replay)

        # The generator's first act is iter(state.dataloader), which puts the real loader back.
        state._dataloader = _Opener(open_loader)
        for batch in iterate(trainer_mode):
            if fetches >= replays:
                self.switch(DATA)  # the batch's transforms
            yield batch
            self.switch(None)
            recording.end_step(pass_)
            fetches += 1
            begin_fetch()
        self.switch(None)
        self._markers.finish_event("event/dataloader")
        recording.end_step(pass_, has_batch=False)
        recording.end_batches(pass_)

    def _prepare_collective(self, move: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ends the data wait: evaluation sums the ranks' samples before a batch's first event."""
        if self.pass_ and self.pass_.is_in(DATA) and self.is_recording:
            self.switch(self._after_fetch)
        return move(*args, **kwargs)

    def _optimizer_starts(self, *_: object) -> None:
        if not is_dynamo_compiling() and not self.events_running:
            self._optimizers_running += 1  # a subclass's step and its parent's both fire the hooks
            self.switch(PHASE["optimizer"])

    def _optimizer_ends(self, *_: object) -> None:
        if not is_dynamo_compiling() and not self.events_running:
            self._optimizers_running -= 1
            if self._optimizers_running <= 0:
                self.switch(self._after_update)

    def _count_samples(self, count: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Counts the batch. The schedulers step next; they cannot be wrapped, as they go into checkpoints."""
        self._optimizers_running = 0
        if self.timeline.top.label.kind == "phase":
            self.switch(None)
        samples, tokens = argument(args, kwargs, 0, "num_samples"), argument(args, kwargs, 1, "num_tokens")
        self.got_batch(self._state.batch, samples, tokens)
        counts = count(*args, **kwargs)
        if self._state.schedulers and self.pass_ is self._passes.get("train"):
            self.switch(PHASE["optimizer"])
        return counts

    def _compute_metrics(self, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.events_running:
            self.switch(None)
        return timed(self.timeline, PHASE["metrics"], compute, *args, **kwargs)


def _close(listeners: Listeners, state: Any, logger: Any) -> None:
    with keeping_signals():  # it may run as the Trainer's finalizer
        listeners.notify("close", state, logger)
        listeners.notify("post_close")


class _Opener:
    def __init__(self, open_loader: Callable[[], Iterator[Any]]) -> None:
        self._open_loader = open_loader

    def __iter__(self) -> Iterator[Any]:
        return self._open_loader()


ADAPTER = Composer
