"""emloop. `model.run` is one opaque call, so it has a row of its own."""

from collections.abc import Callable, Iterator
from typing import Any

from emloop.types import TrainingTerminated

from ..record.labels import PHASE
from .base.adapter import Adapter
from .base.callbacks import Names, is_own

_EVENTS = ("before_training", "after_batch", "after_epoch", "after_epoch_profile", "after_training")


class Emloop(Adapter):
    NAME = "emloop"
    TAKES_MODEL = True
    CALLS = ("run_training", "run_evaluation", "epoch")
    REQUIRES = (
        "_run_epoch",
        "_model.run",
        "_model.save",
        "_hooks",
        "_train_stream_name",
        "_training_epochs_done",
    )

    def hook(self, method: str, kwargs: dict[str, Any]) -> None:
        loop = self.trainer
        self._running = self.profiler.marker("model.run")
        self.start(self.stream or loop._train_stream_name if method == "run_training" else None)
        self.patch(loop, "_run_epoch", self._run_epoch)
        self.patch(loop._model, "run", self._run_model)
        self.time(loop._model, "save", PHASE["checkpoint"])
        names = Names()
        names.update(loop._hooks)
        for hook in {id(hook): hook for hook in loop._hooks}.values():
            for event in _EVENTS:
                if is_own(hook, event, ("emloop",), ("AbstractHook",)):
                    self.time_callback(hook, names[hook], event)

    def _run_epoch(self, run: Callable[..., Any], stream: Any, train: bool) -> Any:
        loop, name = self.trainer, stream.name or ("train" if train else "eval")
        if name == loop._train_stream_name:
            # Epoch 0 only evaluates it, and those steps must not mix with the ones that train.
            name = (self.stream or name) + ("" if train else "_eval")
        with self.inner_passes(TrainingTerminated):
            if train and self.recording:
                self.open_pass(
                    name, None, epoch=loop._training_epochs_done, first_step=self.steps_so_far(name)
                )
            else:
                self.open_pass(name, None)
            return run(stream=_TimedStream(stream, self) if self.pass_ else stream, train=train)

    def _run_model(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.pass_ is None or not isinstance(kwargs.get("stream"), _TimedStream):
            return run(*args, **kwargs)  # a hook's own call
        kwargs["stream"] = kwargs["stream"].real
        with self._running:
            self.switch(None if kwargs.get("train") else PHASE["forward"])
            try:
                return run(*args, **kwargs)
            finally:
                self.switch(None)


class _TimedStream:
    def __init__(self, real: Any, adapter: Adapter) -> None:
        self.real, self._adapter = real, adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __iter__(self) -> Iterator[Any]:
        adapter = self._adapter
        adapter.begin_fetch()
        for batch in self.real:
            adapter.begin_step()
            adapter.got_batch(batch)
            yield batch
            adapter.end_batch()
            adapter.begin_fetch()
        adapter.end_batches()


ADAPTER = Emloop
