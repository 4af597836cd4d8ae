"""What all hosts but Composer share: one job, and passes that number their steps."""

from contextlib import AbstractContextManager
from typing import Any

from ..record.accounts import PHASE, Account
from ..record.call import Call
from ..record.job import Job, Timestamp, length_of, loader_facts
from ..record.recorder import Recorder
from ..record.timeline import Span
from .probes import Probes

DATA = PHASE["data"]
# No one accumulates gradients over more batches. Past this, the update that we wait for is not coming.
MAX_BATCHES_PER_STEP = 1_024


class Driver:
    """One for each Profiler, so that all that is attached to it goes into one run."""

    def __init__(self, recorder: Recorder, profiler: Any) -> None:
        self.recorder, self.profiler = recorder, profiler
        self.probes = Probes(recorder.timeline, recorder.faults)
        self._job: Job | None = None

    def recording(
        self, host: str, *, trains: bool = True, resumed: bool = False, device: Any = None
    ) -> AbstractContextManager[Call | None]:
        """Inside another recording, it joins that one."""
        self._job = self._job or Job(host, resumed=bool(resumed))
        if self.recorder.call is None:
            self._job.device = device
        return self.recorder.recording(self._job, traces_every_stream=not trains)


class Lap:
    """An open pass over a loader. It is also the `state` that the schedule sees."""

    def __init__(
        self,
        driver: Driver,
        call: Call,
        name: str,
        loader: Any,
        *,
        length: int | None = None,
        epoch: int = 0,
        first_step: int = 0,
        first_batch: int = 0,
    ) -> None:
        """`length` and `first_batch` count steps. An epoch that the stream has already had is counted on."""
        self.profiler = driver.profiler
        self.dataloader_label = name
        self.dataloader_len = length_of(loader) if length is None else length
        self.call, self._timeline = call, call.timeline
        # A host's restored state may hold NumPy's numbers, which the files cannot.
        epoch, first_step, first_batch = int(epoch), int(first_step), int(first_batch)
        self._first_step, self._first_batch = first_step, first_batch
        self._span: Span | None = None
        self._batches_without_update = 0
        # How many of the host's events are being dispatched. One that a callback fires is not the loop's.
        self.events_running = 0
        self._passes = passes = driver.recorder.pass_counts
        epoch = max(epoch, passes[name] - (first_batch > 0))
        passes[name] = epoch + 1
        self.stream = call.open_pass(name, epoch, self, loader_facts(loader), first_step)
        self.stream.first_batch = first_batch

    @property
    def timestamp(self) -> Timestamp:
        stream = self.stream
        return Timestamp(stream.epoch, self._first_step + stream.steps, self._first_batch + stream.steps)

    @property
    def is_used_up(self) -> bool:
        return self._first_batch + self.stream.steps == self.dataloader_len

    @property
    def is_fetching(self) -> bool:
        return self._span is not None and self._span.account is DATA

    def switch(self, account: Account | None) -> None:
        """Ends the stretch that the last switch began, and begins another."""
        if self._span is not None:
            self._timeline.leave(self._span)
        self._span = None if account is None else self._timeline.enter(account)

    def begin_step(self, then: Account | None = None) -> None:
        """Unless one is open already."""
        timeline, stream = self._timeline, self.stream
        if self._span is not None:
            timeline.leave(self._span)
        if stream.step is None:
            self.call.begin_step(stream, self._first_step + stream.steps)
        self._span = None if then is None else timeline.enter(then)

    def begin_fetch(self, is_last: bool = False) -> None:
        """The fetch that is known to find the loader empty is no step, so the schedule is not asked."""
        if is_last or self.is_used_up:
            self.switch(DATA)
        else:
            self.begin_step(DATA)

    def leave_whole(self, span: Span) -> None:
        """Ends a span whose row, like a marker's, includes the phases inside it. A Marker costs more."""
        self._timeline.leave(span)
        span.own = span.end - span.start

    def end_batch(self, awaits_update: bool = False) -> None:
        """Under gradient accumulation the step goes on until the optimizer has run."""
        self._batches_without_update = self._batches_without_update + 1 if awaits_update else 0
        if not 0 < self._batches_without_update < MAX_BATCHES_PER_STEP:
            self.call.end_step(self.stream)

    def end_batches(self) -> None:
        """The loader is empty. A step that is open and has had no batch was only the fetch that found out."""
        self.switch(None)
        self.call.end_step(self.stream, has_batch=0 < self._batches_without_update < MAX_BATCHES_PER_STEP)
        self.call.end_batches(self.stream)

    def cut_short(self) -> None:
        self.call.end_step(self.stream, is_complete=False)

    def close(self, is_complete: bool = True) -> None:
        self.call.close_pass(self.stream, is_complete=is_complete)
        if not self.stream.steps:
            self._passes[self.stream.name] = self.stream.epoch
