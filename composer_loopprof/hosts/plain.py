"""A loop of the user's own: `with profiler:`, `profiler.iterate()` and `profiler.step()`."""

import atexit
import dis
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from threading import get_ident
from types import FrameType
from typing import Any, Generic, TypeVar

import torch

from ..calls import is_clean_exit, stack_from
from ..record.errors import LoopLeft
from ..record.process_life import uncaught_error
from ..record.recorder import Recorder
from ..record.signals import RaiseOnRelease, raise_later
from ..stand_ins import Bracket
from . import DESCRIBED
from .base.adapter import DATA, Adapter, check_stream
from .base.patching import Handle, timed
from .base.workload import Workload
from .phases.attached import check_model_and_optimizer
from .phases.models import is_optimizer

T = TypeVar("T")
# The instructions that let go of an iterator in the ordinary way, as `break` does.
_RELEASE_ITERATORS = ("POP_", "FOR_ITER", "END_FOR", "STORE_", "DELETE_", "RETURN_")


class PlainLoop:
    """What the blocks, epochs and steps of one Profiler share. Each of those is an adapter."""

    def __init__(self, profiler: Any, recorder: Recorder) -> None:
        self.profiler, self.recorder = profiler, recorder
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)  # by thread
        self._steps: dict[tuple[int, str], _Steps] = {}  # by thread and stream

    def attach(self, target: Any, stream: str | None, model: Any, optimizer: Any) -> Handle:
        if isinstance(target, torch.nn.Module) and model is None:
            model = target
        elif is_optimizer(target) and optimizer is None:
            optimizer = target
        elif isinstance(target, torch.nn.Module) or is_optimizer(target):
            raise ValueError("attach takes one model and one optimizer; call it again for another")
        else:
            kind = (
                f"the class {target.__name__}"
                if isinstance(target, type)
                else f"this {type(target).__name__}"
            )
            raise ValueError(
                f"cannot attach to {kind}: it must be {DESCRIBED}, or the model or optimizer of a plain loop"
            )
        if stream is not None:
            raise ValueError("a plain loop names its streams in profiler.iterate(loader, stream=...)")
        check_model_and_optimizer(model, optimizer)
        with ExitStack() as stack:
            self.profiler._attached.add(stack, model, optimizer)
            return Handle(stack.pop_all())

    def enter_block(self) -> None:
        self.end_steps()
        block = _Block(self)
        block.begin()
        self._blocks[get_ident()].append(block)

    def exit_block(self, error: BaseException | None) -> None:
        has_left_loop = self.recorder.timeline.error_site is not None
        try:
            self.end_steps()
        finally:
            self._blocks[get_ident()].pop().end(None if is_clean_exit(error) and not has_left_loop else error)

    def step(self, stream: str) -> Bracket:
        check_stream(stream)
        key = (get_ident(), stream)
        if key not in self._steps:
            self._steps[key] = _Steps(self, stream)
        return Bracket(self._steps[key].end_block, self._steps[key].begin_block)

    def end_steps(self, stream: str | None = None) -> None:
        """Ends the passes that `step` keeps open on this thread: those of one stream, or all."""
        for key, steps in reversed(list(self._steps.items())):
            if key[0] == get_ident() and stream in (None, steps.stream) and not steps.depth:
                del self._steps[key]
                steps.end(None)


class _Plain(Adapter):
    """A part of a plain loop. It joins the call that is being recorded, or else is a call of its own."""

    NAME = "plain"
    stream: str

    def __init__(self, loop: PlainLoop, stream: str = "train") -> None:
        super().__init__(loop.profiler, loop.recorder)
        self.stream = stream

    def workload(self) -> Workload:
        return self.attached.workload()

    def begin(self) -> None:
        if self.recorder.recording is None:
            # Otherwise it would be closed after the threads that save its files are gone.
            atexit.register(self.end_at_exit)
            self.stack.callback(atexit.unregister, self.end_at_exit)
        try:
            with self.guard():
                self.record(self.stream)
        except BaseException as error:  # a signal's, after which nobody calls `end`
            self.end(error)
            raise

    def end(self, error: BaseException | None) -> None:
        self.stack.__exit__(None if error is None else type(error), error, None)

    def end_at_exit(self) -> None:
        if (error := uncaught_error()) is not None:
            self.timeline.note_error(error, is_shown_again=False)
        self.end(error)

    @property
    def is_recording(self) -> bool:
        return super().is_recording and self.recorder.recording is self.recording  # it may outlive the block

    def open_own_pass(self, loader: Any, first_batch: int = 0) -> None:
        """Opens a pass, unless another loop of this stream is running: then it is a part of that loop."""
        if self.recording and self.is_recording and not self.recording.is_in_pass(self.stream):
            # The first stream is traced by default, but a loop may well evaluate before it trains.
            stream, first_step = self.stream, self.steps_so_far(self.stream)
            has_train = stream == "train" or self.steps_so_far("train") or self.recording.is_in_pass("train")
            is_main = stream == "train" if has_train else None
            self.open_pass(stream, loader, first_step=first_step, first_batch=first_batch, is_main=is_main)


class _Block(_Plain):
    """`with profiler:`"""

    def end(self, error: BaseException | None) -> None:
        if self.recording:
            self.recording.name_first_stream("train", {})  # markers count even with no loop
            if error is None and not self.job_info.latest_passes:
                self.faults.warn(
                    "no loop",
                    "no step was timed: loop over profiler.iterate(loader), or use profiler.step().",
                )
        super().end(error)


class _Steps(_Plain):
    """The `with profiler.step():` blocks of one stream. They are one pass, which stays open between them."""

    depth = 0  # a step inside another is a part of it

    _is_interrupted = False  # whether an exit or Ctrl-C has left the latest step

    def end_at_exit(self) -> None:
        error, site = uncaught_error(), self.timeline.error_site
        if error is not None and (site is None or not site.is_of(error)):
            self.recorder.later_error, error = error, None
        self.timeline.note_error(error, is_shown_again=False)
        self.end(LoopLeft() if error is None and self._is_interrupted else error)

    def begin_block(self) -> None:
        if not self.is_recording:
            self.end(None)
            self.begin()
        if self.pass_ is None:
            self.open_own_pass(None)
        if not self.depth:
            self.begin_step()
        self.depth += 1

    def end_block(self, error: BaseException | None) -> None:
        self.depth -= 1
        self._is_interrupted = isinstance(error, SystemExit | KeyboardInterrupt)
        if self.depth or not self.is_recording:
            return
        if error is None:
            self.end_batch()
        else:
            self.cut_step_short()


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
            self._backwards = self.attached.backwards
        else:
            self.end_batches()
            self._warn_if_never_updated()
        return held

    def _join_call(self) -> None:
        self.begin()
        self.open_own_pass(self._loader, first_batch=self._steps)
        self._updates = self.attached.update_count()

    def _end_batch(self) -> None:
        assert self.recording
        attached = self.attached
        if self._batches == 1 and self.pass_ not in self.recording.passes and len(self.recording.passes) > 1:
            self.faults.warn(  # the outer loop's step ended after one batch of this one
                "zip",
                f"{self.stream} is read in step with {self.recording.current.name}, so it counts as that "
                "stream's data. Write profiler.iterate(zip(a, b)).",
            )
            self.close_pass()
            return
        updates = attached.update_count()
        is_updated, self._updates = updates != self._updates, updates
        has_gradients = attached.backwards != self._backwards if attached.models else self.stream == "train"
        self._awaits_update = bool(attached.optimizers) and has_gradients and not is_updated
        self._has_updated = self._has_updated or is_updated
        self.end_batch(self._awaits_update)

    def _warn_if_never_updated(self) -> None:
        if self._awaits_update and not self._has_updated and self._batches > 1:
            self.faults.warn(
                "no update",
                f"the attached optimizer never stepped in an epoch of {self.stream}, and no other did, "
                "so its batches count as one step. Attach no optimizer if the loop has none.",
            )

    def batches(self) -> Iterator[Any]:
        """Yields the batches. Only a generator learns that a `for` over it was left."""
        loop = _for_loop_around(sys._getframe())
        try:
            while held := self.fetch():
                yield held.pop()
        except GeneratorExit:  # a `break` or an exception in the body
            try:
                is_raising = loop is not None and _is_raising(loop, sys._getframe())
                if is_raising and self.is_recording:
                    self.timeline.note_error(None)
                self.close_pass()
                self._iterator = None
                self.end(LoopLeft() if is_raising else None)
            except BaseException as error:  # a signal's, and Python discards what a finalizer raises
                raise_later(error, sys._getframe())
                RaiseOnRelease()  # the job may be about to exit
            return
        except BaseException as error:
            self.end(error)
            raise
        self.end(None)


def _consumer(generator: FrameType) -> tuple[int, str]:
    """Returns the id and the instruction of the frame that uses a generator, past others such as tqdm's."""
    for frame in stack_from(generator):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return id(frame), dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return 0, ""


def _for_loop_around(generator: FrameType) -> int | None:
    frame, instruction = _consumer(generator)
    return frame if instruction == "FOR_ITER" else None


def _is_raising(loop: int, generator: FrameType) -> bool:
    """Tells whether an exception is closing a `for` loop's generator. Python does not say so."""
    frame, instruction = _consumer(generator)
    return frame == loop and not instruction.startswith(_RELEASE_ITERATORS)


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
