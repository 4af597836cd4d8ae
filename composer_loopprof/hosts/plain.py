"""A loop of the user's own: `with profiler:`, `profiler.iterate()` and `profiler.step()`."""

import atexit
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from threading import get_ident
from typing import Any, Generic, TypeVar

import torch

from ..record.recorder import Recorder
from ..record.signals import RaiseOnRelease, raise_later
from . import DESCRIBED
from .base.adapter import DATA, Adapter, check_stream
from .base.model_hooks import ModelHooks, check_model_and_optimizer
from .base.patching import Handle, timed
from .base.workload import Workload

T = TypeVar("T")


class PlainLoop:
    """What the blocks, epochs and steps of one Profiler share. Each of those is an adapter."""

    def __init__(self, profiler: Any, recorder: Recorder) -> None:
        self.profiler, self.recorder = profiler, recorder
        self.model_hooks = ModelHooks(recorder.timeline, recorder.faults)
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)  # by thread
        self._steps: dict[tuple[int, str], _Steps] = {}  # by thread and stream

    def attach(self, host: Any, stream: str | None, model: Any, optimizer: Any) -> Handle:
        if isinstance(host, torch.nn.Module) and model is None:
            model = host
        elif isinstance(host, torch.optim.Optimizer) and optimizer is None:
            optimizer = host
        elif isinstance(host, torch.nn.Module | torch.optim.Optimizer):
            raise ValueError("attach takes one model and one optimizer; call it again for another")
        else:
            kind = f"the class {host.__name__}" if isinstance(host, type) else f"this {type(host).__name__}"
            raise ValueError(
                f"cannot attach to {kind}: it must be {DESCRIBED}, or the model or optimizer of a plain loop"
            )
        if stream is not None:
            raise ValueError("a plain loop names its streams in profiler.iterate(loader, stream=...)")
        check_model_and_optimizer(model, optimizer)
        with ExitStack() as stack:
            self.model_hooks.add(stack, model, optimizer)
            return Handle(stack.pop_all())

    def enter_block(self) -> None:
        self.end_steps()
        block = _Block(self)
        self._blocks[get_ident()].append(block)
        block.begin()

    def exit_block(self, error: BaseException | None) -> None:
        try:
            self.end_steps()
        finally:
            self._blocks[get_ident()].pop().end(error)

    def step(self, stream: str) -> Any:
        check_stream(stream)
        key = (get_ident(), stream)
        if key not in self._steps:
            self._steps[key] = _Steps(self, stream)
        return self._steps[key].step()

    def end_steps(self, stream: str | None = None) -> None:
        """Ends the passes that `step` keeps open on this thread: those of one stream, or all."""
        for key, steps in reversed(list(self._steps.items())):
            if key[0] == get_ident() and stream in (None, steps.stream) and not steps.is_in_step:
                del self._steps[key]
                steps.end(None)


class _Plain(Adapter):
    """A part of a plain loop. It joins the call that is being recorded, or else is a call of its own."""

    NAME = "plain"
    stream: str

    def __init__(self, loop: PlainLoop, stream: str = "train") -> None:
        super().__init__(loop.profiler, loop.recorder)
        self.model_hooks, self.stream = loop.model_hooks, stream

    def workload(self) -> Workload:
        return self.model_hooks.workload()

    def begin(self) -> None:
        if self.recorder.recording is None:
            # Otherwise it would be closed after the threads that save its files are gone.
            atexit.register(self.stack.close)
            self.stack.callback(atexit.unregister, self.stack.close)
        with self.guard():
            self.record(self.stream)

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self.stack.close()
        else:
            self.stack.__exit__(type(error), error, error.__traceback__)

    @property
    def is_recording(self) -> bool:
        return super().is_recording and self.recorder.recording is self.recording  # it may outlive the block

    def open_own_pass(self, loader: Any, first_batch: int = 0) -> None:
        """Opens a pass, unless another loop of this stream is running: then it is a part of that loop."""
        if self.recording and self.is_recording and not self.recording.is_in_pass(self.stream):
            # The first stream is traced by default, but a loop may well evaluate before it trains.
            has_train = (
                self.stream == "train" or self.steps_so_far("train") > 0 or self.recording.is_in_pass("train")
            )
            is_main = self.stream == "train" if has_train else None
            first_step = self.steps_so_far(self.stream)
            self.open_pass(
                self.stream, loader, first_step=first_step, first_batch=first_batch, is_main=is_main
            )


class _Block(_Plain):
    """`with profiler:`"""

    def end(self, error: BaseException | None) -> None:
        if self.recording:
            self.recording.name_first_stream("train", {})  # markers count even with no loop
            if error is None and not self.host_info.latest_passes:
                self.faults.warn(
                    "no loop",
                    "no step was timed: loop over profiler.iterate(loader), or use profiler.step().",
                )
        super().end(error)


class _Steps(_Plain):
    """The `with profiler.step():` blocks of one stream. They are one pass, which stays open between them."""

    is_in_step = False

    @contextmanager
    def step(self) -> Iterator[None]:
        if not self.is_recording:
            self.end(None)
            self.begin()
        if self.pass_ is None:
            self.open_own_pass(None)
        if self.is_in_step:
            yield
            return
        self.begin_step()
        self.is_in_step = True
        try:
            yield
        except BaseException:
            if self.is_recording:
                self.cut_step_short()
            raise
        finally:
            self.is_in_step = False
        if self.is_recording:
            self.end_batch()


class _Epoch(_Plain):
    """One loop over a loader. It is one pass, unless the call ends under it and another takes over."""

    def __init__(self, loop: PlainLoop, loader: Iterable[Any], stream: str) -> None:
        super().__init__(loop, stream)
        self._loader = loader
        self._iterator: Iterator[Any] | None = None
        self._batches = self._steps = 0
        self._backwards = 0
        self._awaits_update = self._has_updated = False

    def fetch(self) -> list[Any]:
        """Returns the next batch in a list, from which the loop can take the only reference; or nothing."""
        if self._iterator is None:
            self._join_call()
            # Before the first step, so that workers are not forked inside a torch.profiler session.
            self._iterator = timed(self.timeline, DATA, iter, self._loader)
        elif self.pass_ and self.is_recording:
            self._end_batch()
        elif self.pass_:
            self._steps += self.pass_.steps
            self.end(None)
            self._join_call()
        if self.pass_ is None:
            return timed(self.timeline, DATA, list, islice(self._iterator, 1))

        if self._batches != self.pass_.dataloader_len:
            self.begin_step()
        self.switch(DATA)
        held = list(islice(self._iterator, 1))
        if held:
            self.begin_step()
            self.got_batch(held[0])
            self._batches += 1
            self._backwards = self.model_hooks.backwards
        else:
            self.end_batches()
            self._warn_if_never_updated()
        return held

    def _join_call(self) -> None:
        self.begin()
        self.open_own_pass(self._loader, first_batch=self._steps)
        self._updates = self.model_hooks.count_updates()

    def _end_batch(self) -> None:
        assert self.recording
        hooks = self.model_hooks
        if self._batches == 1 and self.pass_ not in self.recording.passes and len(self.recording.passes) > 1:
            self.faults.warn(  # the outer loop's step ended after one batch of this one
                "zip",
                f"{self.stream} is read in step with {self.recording.current.name}, so it counts as that "
                "stream's data. Write profiler.iterate(zip(a, b)).",
            )
            self.close_pass()
            return
        updates = hooks.count_updates()
        is_updated, self._updates = updates != self._updates, updates
        has_gradients = hooks.backwards != self._backwards if hooks.models else self.stream == "train"
        self._awaits_update = bool(hooks.optimizers) and has_gradients and not is_updated
        self._has_updated = self._has_updated or is_updated
        self.end_batch(self._awaits_update)

    def _warn_if_never_updated(self) -> None:
        if self._awaits_update and not self._has_updated and self._batches > 1:
            self.faults.warn(
                "no update",
                f"the attached optimizer never stepped in an epoch of {self.stream}, "
                "so its batches count as one step. Attach the optimizer that is in use.",
            )

    def batches(self) -> Iterator[Any]:
        """Yields the batches. Only a generator learns that a `for` over it was left."""
        try:
            while held := self.fetch():
                yield held.pop()
        except GeneratorExit as left:  # a `break` or an exception in the body: Python does not say which
            try:
                self.close_pass()
                self._iterator = None
                self.end(left)
            except BaseException as error:  # a signal's, and Python discards what a finalizer raises
                raise_later(error, sys._getframe())
                RaiseOnRelease()  # the job may be about to exit
            return
        except BaseException as error:
            self.end(error)
            raise
        self.end(None)


class TimedLoader(Generic[T]):
    """What `Profiler.iterate` returns. It has the length and the attributes of its loader.

    Each `for` over it is an epoch with a generator of its own, so `break` ends it even if tqdm holds this.
    """

    def __init__(self, loop: PlainLoop, loader: Iterable[T], stream: str) -> None:
        check_stream(stream)
        self._loop, self._loader, self._stream = loop, loader, stream
        self._by_next: Iterator[T] | None = None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __next__(self) -> T:
        self._by_next = iter(self)
        return next(self._by_next)

    def __iter__(self) -> Iterator[T]:
        if self._by_next:
            return self._by_next
        self._loop.end_steps(self._stream)
        return _Epoch(self._loop, self._loader, self._stream).batches()
