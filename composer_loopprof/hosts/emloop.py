"""emloop. `model.run` is one opaque call, so it has a row of its own."""

from collections.abc import Callable, Iterator
from typing import Any

from emloop.types import TrainingTerminated

from ..record.accounts import PHASE
from .adapter import Adapter
from .callbacks import Names, is_own
from .driver import Lap

_EVENTS = ("before_training", "after_batch", "after_epoch", "after_epoch_profile", "after_training")


class Emloop(Adapter):
    NAME = "emloop"
    TAKES_MODEL = True
    CALLS = ("run_training", "run_evaluation", "epoch")
    SEAMS = (
        "_run_epoch",
        "_model.run",
        "_model.save",
        "_hooks",
        "_train_stream_name",
        "_training_epochs_done",
    )

    def attach(self, stack: Any) -> None:
        self._steps: dict[str, int] = {}
        super().attach(stack)

    def hook(self, method: str) -> None:
        loop = self.host
        self._running = self.driver.profiler.marker("model.run")
        self.start(self.stream or loop._train_stream_name if method == "run_training" else None)
        self.shadow(loop, "_run_epoch", self._run_epoch)
        self.shadow(loop._model, "run", self._run_model)
        self.time(loop._model, "save", "checkpoint")
        names = Names()
        names.update(loop._hooks)
        for hook in {id(hook): hook for hook in loop._hooks}.values():
            for event in _EVENTS:
                if is_own(hook, event, ("emloop",), ("AbstractHook",)):
                    self.time_callback(hook, names[hook], event)

    def _run_epoch(self, run: Callable[..., Any], stream: Any, train: bool) -> Any:
        loop, name = self.host, stream.name or ("train" if train else "eval")
        if name == loop._train_stream_name:
            # Epoch 0 only evaluates it, and those steps must not mix with the ones that train.
            name = (self.stream or name) + ("" if train else "_eval")
        with self.inner_laps(TrainingTerminated):
            if train:
                self.open_lap(
                    name, None, epoch=loop._training_epochs_done, first_step=self._steps.get(name, 0)
                )
            else:
                self.open_lap(name, None)
            if (lap := self.lap) is None:
                return run(stream=stream, train=train)
            try:
                return run(stream=_TimedStream(stream, lap), train=train)
            finally:
                self._steps[name] = lap.timestamp.batch

    def _run_model(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (lap := self.lap) is None or not isinstance(kwargs.get("stream"), _TimedStream):
            return run(*args, **kwargs)  # a hook's own call
        kwargs["stream"] = kwargs["stream"].real
        with self._running:
            lap.switch(None if kwargs.get("train") else PHASE["forward"])
            try:
                return run(*args, **kwargs)
            finally:
                lap.switch(None)


class _TimedStream:
    def __init__(self, real: Any, lap: Lap) -> None:
        self.real, self._lap = real, lap

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __iter__(self) -> Iterator[Any]:
        lap = self._lap
        lap.begin_fetch()
        for batch in self.real:
            lap.begin_step()
            yield batch
            lap.end_batch()
            lap.begin_fetch()
        lap.end_batches()


ADAPTER = Emloop
