"""A loop of the user's own."""

import atexit
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from threading import get_ident
from typing import Any, Generic, TypeVar

from ..record.call import Call
from ..record.job import length_of
from ..record.recorder import Recorder
from .driver import DATA, Driver, Lap
from .seams import timed

T = TypeVar("T")


class PlainLoop:
    def __init__(self, recorder: Recorder, profiler: Any) -> None:
        self.driver = Driver(recorder, profiler)
        self.steps: Counter[str] = Counter()
        self._blocks: defaultdict[int, list[ExitStack]] = defaultdict(list)  # by thread

    def __enter__(self) -> None:
        self._blocks[get_ident()].append(stack := ExitStack())
        if call := self.record(stack):
            stack.push(lambda error_type, *_: self._notice_no_loop(call, error_type is None))

    def _notice_no_loop(self, call: Call, succeeded: bool) -> None:
        recorder = self.driver.recorder
        call.name_first_stream("train", {})  # markers count even with no loop
        if succeeded and not recorder.pass_counts and len(call.passes) == 1:
            recorder.faults.warn("no loop", "no step was timed: loop over profiler.iterate(loader).")

    def __exit__(self, *exception: Any) -> None:
        self._blocks[get_ident()].pop().__exit__(*exception)

    def record(self, stack: ExitStack) -> Call | None:
        if self.driver.recorder.call is None:
            # A suspended generator would be closed after the threads that save its files are gone.
            atexit.register(stack.close)
            stack.callback(atexit.unregister, stack.close)
        return stack.enter_context(self.driver.recording("plain"))

    def iterate(self, loader: Iterable[T], stream: str) -> Iterator[T]:
        if not isinstance(stream, str) or not stream:
            raise ValueError(f"stream must be a name, not {stream!r}")
        return _Epoch(self, loader, stream)


class _Epoch(Generic[T]):
    """Each `for` is an epoch with a generator of its own, so `break` ends it even if tqdm holds this."""

    def __init__(self, loop: PlainLoop, loader: Iterable[T], name: str) -> None:
        self._loop, self._loader, self._name = loop, loader, name
        self._iterator: Iterator[T] | None = None
        self._by_next: Iterator[T] | None = None
        self._batches = self._steps = 0
        self._is_over = self._is_zipped = False

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __next__(self) -> T:
        self._by_next = self._by_next or self._start()
        return next(self._by_next)

    def __iter__(self) -> Iterator[T]:
        return self._by_next or self._start()

    def _start(self) -> Iterator[T]:
        # On a new object: a generator that referred back to this one would outlive its last user.
        return _Epoch(self._loop, self._loader, self._name)._passes()

    def _passes(self) -> Iterator[T]:
        """One pass, unless the recording ends under it and another has to take over."""
        while not self._is_over:
            with ExitStack() as stack:
                call = self._loop.record(stack)
                # Without a call, another thread's loop is being recorded.
                if call is None or self._is_zipped or any(p.name == self._name for p in call.passes[1:]):
                    yield from self._as_data_of_another_loop()
                else:
                    yield from self._timed(self._open(call))

    def _as_data_of_another_loop(self) -> Iterator[T]:
        timeline = self._loop.driver.recorder.timeline
        if self._iterator is None:
            self._iterator = timed(timeline, DATA, iter, self._loader)
        while held := timed(timeline, DATA, list, islice(self._iterator, 1)):
            yield held.pop()
        self._is_over = True

    def _open(self, call: Call) -> Lap:
        loop, name = self._loop, self._name
        lap = Lap(loop.driver, call, name, self._loader, first_step=loop.steps[name], first_batch=self._steps)
        recorder = loop.driver.recorder
        settings = recorder.settings
        if settings.trace_streams is None and "train" in recorder.pass_counts and recorder.attempt:
            # The first stream is traced by default, but a loop may well evaluate before it trains.
            rank_traces = settings.ranks is None or recorder.attempt.header.rank in settings.ranks
            lap.stream.is_main = name == "train"
            lap.stream.is_traced = name == "train" and rank_traces
        return lap

    def _timed(self, lap: Lap) -> Iterator[T]:
        recorder, probes = self._loop.driver.recorder, self._loop.driver.probes
        call, timeline, length = lap.call, recorder.timeline, length_of(self._loader)
        updates_before, is_complete, awaits_update = probes.updates, False, False
        try:
            if self._iterator is None:
                # Before the first step, so that workers are not forked inside a torch.profiler session.
                lap.switch(DATA)
                self._iterator = iter(self._loader)
            iterator = self._iterator
            while recorder.call is call and timeline.thread == get_ident():
                if self._batches == length:
                    lap.switch(DATA)
                else:
                    lap.begin_step(DATA)
                try:
                    held = [next(iterator)]  # so that the batch is freed as soon as the loop lets go of it
                except StopIteration:
                    self._is_over = True
                    lap.end_batches()
                    break
                lap.begin_step()
                self._batches += 1
                backwards, updates = probes.backwards, probes.updates
                yield held.pop()
                if self._batches == 1 and lap.stream not in call.passes and len(call.passes) > 1:
                    self._is_zipped = True  # the outer loop's step ended after one batch of this one
                    recorder.faults.warn(
                        "zip",
                        f"{self._name} is read in step with {call.current.name}, so it counts as that "
                        "stream's data. Write profiler.iterate(zip(a, b)).",
                    )
                    break
                awaits_update = (
                    probes.optimizers > 0
                    and probes.updates == updates
                    and (probes.backwards != backwards if probes.models else self._name == "train")
                )
                if timeline.thread == get_ident():
                    lap.end_batch(awaits_update)
            is_complete = True
        except GeneratorExit:  # a `break`, or an exception in the loop's body: Python does not say which
            is_complete = True
            raise
        finally:
            if timeline.thread == get_ident():
                lap.close(is_complete)
            self._steps += lap.stream.steps
            self._loop.steps[self._name] += lap.stream.steps
        if awaits_update and probes.updates == updates_before and self._batches > 1:
            recorder.faults.warn(
                "no update",
                f"the attached optimizer never stepped in an epoch of {self._name}, "
                "so its batches count as one step. Attach the optimizer that is in use.",
            )
