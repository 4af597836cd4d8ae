"""Hugging Face Transformers' Trainer."""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

from accelerate import data_loader
from torch.utils.data import IterableDataset

from ..phases import ROLLOUT
from ..record.batches import sizes_of
from ..record.labels import PHASE, STEP, SpanLabel
from ..record.passes import Pass
from .base.adapter import DATA, Adapter
from .base.callbacks import Dispatch, is_own
from .base.patching import argument, timed
from .base.workload import Workload, length_of
from .phases.loop import Loop
from .phases.models import Models
from .phases.watcher import PhaseWatcher

# After the first comes the update; after the second, the scheduler and zero_grad.
_BEFORE_OPTIMIZER = ("on_pre_optimizer_step", "on_optimizer_step")
_ROLLOUT_STEP = "A step is what the trainer does to prepare a batch, from its first call of generate() on."


class Transformers(Adapter):
    NAME = "Transformers"
    CALLS = ("train", "evaluate", "predict")
    REQUIRES = (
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

    def hook(self, method: str, kwargs: dict[str, Any]) -> None:
        trainer = self.trainer
        self._callbacks = _Callbacks(self.recorder, trainer.callback_handler, "callbacks")
        self._is_loader_empty = self._replays = self._lacks_size = False
        self._preparing: ExitStack | None = None  # closes when a subclass has prepared a training batch
        self._training: Pass | None = None
        if method != "train":
            self.start(None, title=self._title())
        self.patch(trainer.callback_handler, "call_event", self._call_event)
        self.patch(trainer, "get_batch_samples", self._fetch)
        self._moved: dict[int, dict[str, float]] = {}  # the sizes of batches that are yet to be used, by id
        self.patch(data_loader, "send_to_device", self._move_batch)
        self.patch(trainer.accelerator, "gather", self._gather)
        self.patch(trainer, "evaluation_loop", self._evaluation)
        self.patch(trainer, "prediction_step", self._prediction_step)
        if type(trainer)._prepare_inputs.__module__.partition(".")[0] == "transformers":
            self.time(trainer, "_prepare_inputs", PHASE["to_device"])
        else:  # a subclass may do anything in there: TRL's GRPO generates, scores and gathers
            self.patch(trainer, "_prepare_inputs", self._prepare_inputs)
        self.time(trainer, "compute_loss", PHASE["forward"])
        self.time(trainer.accelerator, "backward", PHASE["backward"])
        self.time(trainer.accelerator, "clip_grad_norm_", PHASE["optimizer"])
        self.time(trainer, "_save_checkpoint", PHASE["checkpoint"])
        for name in ("compute_metrics", "preprocess_logits_for_metrics"):
            if getattr(trainer, name, None):
                self.time(trainer, name, PHASE["metrics"])

    def workload(self) -> Workload:
        return Workload(self.trainer.model, self.trainer.optimizer, self.trainer.args.device)

    def log_pass(self, pass_: Pass) -> None:
        """Tells only the callbacks of `report_to`. `Trainer.log` would print, and add to the history."""
        trainer = self.trainer
        if not trainer.state.is_world_process_zero or self.methods[-1:] == ["predict"]:  # that logs nothing
            return
        for callback in trainer.callback_handler.callbacks:
            modules = (kind.__module__ for kind in type(callback).__mro__)
            if any(module.startswith("transformers.integrations") for module in modules):
                control = copy.copy(trainer.control)
                callback.on_log(
                    trainer.args, trainer.state, control, logs=pass_.metrics(), model=trainer.model
                )

    def _title(self) -> str | None:
        arguments = self.trainer.args
        return None if arguments.run_name == arguments.output_dir else arguments.run_name

    def _prepare_inputs(self, prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(self.profiler.marker("_prepare_inputs"))
            if self.is_recording and self.pass_ is self._training:
                self._preparing = stack
                stack.callback(setattr, self, "_preparing", None)
            prepared = prepare(*args, **kwargs)
        if self._lacks_size:  # GRPO fetches prompts, and trains on a part of their answers
            self.got_batch(prepared)
        return prepared

    def generation_starts(self, model: Any) -> None:
        """Makes the rest of a subclass's `_prepare_inputs` a rollout, as what it generates is trained on."""
        if (stack := self._preparing) and (recording := self.recording) and self.pass_:
            stack.close()
            if ROLLOUT not in recording.step_definitions:
                recording.define_step(ROLLOUT, _ROLLOUT_STEP)
            stack.enter_context(self.inner_passes())
            self.open_pass(ROLLOUT, None, first_step=self.steps_so_far(ROLLOUT))
            self.begin_step()
            watcher = PhaseWatcher(get_ident(), Models(), _Scoring(self))
            stack.callback(watcher.close)
            watcher.start()

    def _call_event(self, dispatch: Callable[..., Any], /, event: str, *args: Any, **kwargs: Any) -> Any:
        if event in ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"):
            with self.guard():
                self._between_steps(event)
        if not self.is_recording:
            return dispatch(event, *args, **kwargs)
        self.switch(None)
        control = self._callbacks.run(event, dispatch, (event, *args), kwargs)
        if event in _BEFORE_OPTIMIZER:
            self.switch(PHASE["optimizer"])
        elif event == "on_prediction_step" and self.pass_ and self.pass_ is not self._training:
            self.end_batch()
            self.begin_fetch()
            if self.pass_.is_used_up:
                self.end_batches()
        return control

    def _between_steps(self, event: str) -> None:
        trainer, name = self.trainer, self.stream or "train"
        step = trainer.state.global_step
        if event == "on_train_begin":
            # auto_find_batch_size starts again after running out of memory.
            self.close_pass(is_complete=False)
            if self.recording is None:  # not earlier: the checkpoint to resume from is loaded only now
                self.start(name, resumed=step > 0, first_step=step, title=self._title())
                if deepspeed := getattr(trainer.accelerator, "deepspeed_engine_wrapped", None):
                    self.time(deepspeed.engine, "step", PHASE["optimizer"])  # it runs inside `backward`
            self._is_first_epoch = True
        elif event == "on_epoch_begin":
            loader = trainer.callback_handler.train_dataloader
            batches = length_of(loader)
            length = batches and math.ceil(batches / trainer.args.gradient_accumulation_steps)
            first_batch = step % length if length and self._is_first_epoch else 0
            place = {"epoch": int(trainer.state.epoch or 0), "first_step": step, "first_batch": first_batch}
            self.open_pass(name, loader, length=length, max_steps=trainer.state.max_steps, **place)
            self._training = self.pass_
            # A sampler skips what was done without reading it. A stream has to be read again.
            is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
            skips = (first_batch if length else step) > 0 and not trainer.args.ignore_data_skip
            self._replays = self._is_first_epoch and is_stream and skips
            self._is_first_epoch = self._is_loader_empty = False
        else:
            self._end_step()
            self.end_batches()
            if event == "on_train_end":  # while its loggers are still open
                self.close_pass()

    def _end_step(self) -> None:
        if self.pass_ and self.pass_.step:
            self.end_batch()

    def _fetch(self, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Times the fetch of all of a step's microbatches, which comes before on_step_begin."""
        if self.pass_ is None or self._is_loader_empty:
            return fetch(*args, **kwargs)
        self._end_step()  # only now, because evaluation and saving follow on_step_end
        if self._replays:
            self._replays = False
            self.switch(self.replay)
        else:
            self.begin_fetch()
        fetched = fetch(*args, **kwargs)
        if fetched[0]:
            self.begin_step()
            for batch in fetched[0]:
                self._count_batch(batch)
        else:  # the Trainer goes on asking a loader of unknown length, up to max_steps times
            self._is_loader_empty = True
            self.end_batches()
        return fetched

    def _move_batch(self, move: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Reads a batch's padding while it is on the CPU. Accelerate moves it before the Trainer sees it."""
        moved = move(batch, *args, **kwargs)
        if self.is_recording:
            self._moved[id(moved)] = sizes_of(batch)
        return moved

    def _count_batch(self, batch: Any) -> None:
        if self.recording and self.is_recording and self.recording.current.step:
            sizes = self._moved.pop(id(batch), {}) or sizes_of(batch)
            self._lacks_size = not sizes
            self.recording.count_sizes(sizes)

    def _gather(self, gather: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ends the data wait: the fetch may end by summing the ranks' label counts, which waits for them."""
        if self.pass_ and self.pass_ is self._training and self.pass_.is_in(DATA) and self.is_recording:
            self.switch(None)
        return gather(*args, **kwargs)

    def _evaluation(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.inner_passes():
            name = argument(args, kwargs, 4, "metric_key_prefix", "eval")
            self.open_pass(str(name), argument(args, kwargs, 0, "dataloader"))
            self.begin_fetch()
            output = run(*args, **kwargs)
            self.end_batches()
            return output

    def _prediction_step(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.pass_ is not self._training:  # a subclass may evaluate in a loop of its own
            self.begin_step()
            self._count_batch(argument(args, kwargs, 1, "inputs"))
        return timed(self.timeline, PHASE["forward"], run, *args, **kwargs)


class _Scoring(Loop):
    """Has the models that a rollout calls timed, such as a reference or a reward model."""

    def __init__(self, adapter: Adapter) -> None:
        self.timeline, self.labels, self.faults = adapter.timeline, adapter.labels, adapter.faults

    def is_timed(self, label: SpanLabel, module: Any = None) -> bool:
        return self.timeline.top.label is STEP  # and not inside generate()


class _Callbacks(Dispatch):
    def plan(self, member: Any, name: str, event: Any) -> tuple[Any, SpanLabel | None]:
        is_timed = is_own(member, event, ("transformers",), ("TrainerCallback",))
        return member, self.label(name, event) if is_timed else None


ADAPTER = Transformers
