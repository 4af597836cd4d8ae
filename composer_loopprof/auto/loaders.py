"""Times a script's DataLoaders, and the queues through which its threads hand their batches on."""

import queue
import threading
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, dataloader

from ..hosts.base.adapter import DATA
from ..hosts.base.workload import length_of, loader_facts
from ..hosts.phases.global_patches import OnReturn
from ..record import clock
from ..record.batches import sizes_of
from .passes import Iteration
from .steps import StepFinder

if TYPE_CHECKING:
    from .loops import LoopWatcher


class _Fetch(NamedTuple):
    """A fetch that was not recorded, as it came before any model or on another thread."""

    iteration: Iteration
    sizes: dict[str, float]
    nanoseconds: int


class _Reader(threading.local):
    latest: _Fetch | None = None


class Loaders:
    """The part of a `LoopWatcher` that tells its finder of each fetch."""

    def __init__(self, watcher: "LoopWatcher") -> None:
        self._watcher = watcher
        # By iterator or queue.
        self._iterations: weakref.WeakKeyDictionary[Any, Iteration] = weakref.WeakKeyDictionary()
        # The queues that get a loader's batches, each with that loader's settings.
        self._fed: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._reader = _Reader()
        self._watches_queues = False

    def start(self) -> None:
        patch = self._watcher.patches.patch
        patch(DataLoader, "__iter__", self._loader_starts, self._loader_starts_elsewhere)
        patch(dataloader._BaseDataLoaderIter, "__next__", self._fetch_starts, self._fetch_starts_elsewhere)

    def watch_torchdata(self, module: ModuleType) -> None:
        """Its loader has an `__iter__` of its own."""
        listeners = self._loader_starts, self._loader_starts_elsewhere
        self._watcher.patches.patch(module.StatefulDataLoader, "__iter__", *listeners)

    @property
    def is_reading(self) -> bool:
        """Whether this thread is in the middle of a loader, unrecorded."""
        return self._reader.latest is not None and not self._reader.latest.iteration.is_over

    def catch_up(self, steps: StepFinder) -> None:
        """Tells a recording that has just begun of the batch that its thread is working on."""
        if self._reader.latest and self.is_reading:
            steps.fetch_was_missed(*self._reader.latest)
        self._reader.latest = None

    def _finder(self) -> StepFinder | None:
        """Returns the finder. A loader that is read before any model exists is a part of the set-up."""
        if self._watcher.opaque_spans or not self._watcher.has_model:
            return None
        self._reader.latest = None
        if steps := self._watcher.started_loop():
            self._watcher.leave_model()
        return steps

    def _loader_starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        def note(iterator: Any) -> None:
            self._note_iteration(args[0], iterator)

        if not (steps := self._finder()):
            return note
        steps.loader_starts()
        return self._watcher.timed_as_a_whole(steps, DATA, note)

    def _note_iteration(self, loader: Any, iterator: Any) -> None:
        if isinstance(iterator, dataloader._BaseDataLoaderIter):
            # Once asked for its length, a loader of an iterable dataset warns if there are more batches.
            is_sized = not isinstance(getattr(loader, "dataset", None), IterableDataset)
            length = length_of(loader) if is_sized else None
            self._iterations[iterator] = Iteration(loader_facts(loader), length, weakref.ref(iterator))

    def _iteration_of(self, iterator: Any) -> Iteration:
        return self._iterations.get(iterator) or self._iterations.setdefault(iterator, Iteration())

    def _fetch_starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        if steps := self._finder():
            return self._time_fetch(steps, self._iteration_of(args[0]))
        return None if self._watcher.opaque_spans else self._note_fetch(args[0])

    def _time_fetch(self, steps: StepFinder, iteration: Iteration) -> OnReturn:
        steps.fetch_starts(iteration)

        def ends(batch: Any) -> None:
            if isinstance(batch, StopIteration):
                steps.loader_ends(iteration)
            elif not isinstance(batch, BaseException):
                steps.fetch_ends(iteration, batch)

        return self._watcher.timed_as_a_whole(steps, DATA, ends)

    def _note_fetch(self, iterator: Any) -> OnReturn:
        iteration, began = self._iteration_of(iterator), clock.now()

        def ends(batch: Any) -> None:
            if isinstance(batch, StopIteration):
                iteration.is_used_up = True
            elif not isinstance(batch, BaseException):
                iteration.batches += 1
                nanoseconds = clock.now() - began
                sizes = {} if self._watcher.is_training else sizes_of(batch)
                self._reader.latest = _Fetch(iteration, sizes, nanoseconds)

        return ends

    # Threads that read ahead

    def _loader_starts_elsewhere(self, args: Any, kwargs: Any) -> OnReturn:
        self._watch_queues()
        return lambda iterator: self._note_iteration(args[0], iterator)

    def _fetch_starts_elsewhere(self, args: Any, kwargs: Any) -> OnReturn:
        self._watch_queues()
        return self._note_fetch(args[0])

    def _watch_queues(self) -> None:
        if not self._watches_queues:
            self._watches_queues, patch = True, self._watcher.patches.patch
            for kind in (queue.Queue, queue.PriorityQueue):  # the reader may be holding `put` already
                patch(kind, "_put", lambda *_: None, self._put_elsewhere)
            patch(queue.Queue, "get", self._wait_starts, self._wait_starts_elsewhere)

    def _put_elsewhere(self, args: Any, kwargs: Any) -> None:
        if self._reader.latest and self.is_reading:
            self._fed[args[0]] = self._reader.latest.iteration.facts

    def _wait_starts_elsewhere(self, args: Any, kwargs: Any) -> OnReturn:
        """A thread that takes batches from one queue, as to copy them to the GPU, feeds the next."""

        def ends(_: Any) -> None:
            if args[0] in self._fed:
                self._reader.latest = _Fetch(Iteration(self._fed[args[0]]), {}, 0)

        return ends

    def _wait_starts(self, args: Any, kwargs: Any) -> OnReturn | None:
        if self._watcher.call or self._watcher.opaque_spans:
            return None
        if args[0] in self._fed:
            return self._time_wait(args[0])
        began = clock.now()

        def ends(batch: Any) -> None:
            # The loop waits for a new queue's first batch before that shows what the queue is for.
            if args[0] not in self._fed:
                return
            waited = clock.now() - began
            if steps := self._watcher.recording_loop():
                steps.timeline.settle()
                steps.timeline.top.own -= min(waited, steps.timeline.top.own)
            if (timed := self._time_wait(args[0])) and (steps := self._watcher.recording_loop()):
                steps.timeline.top.own += waited
                timed(batch)

        return ends

    def _time_wait(self, source: Any) -> OnReturn | None:
        if not (steps := self._finder()):
            return None
        if source not in self._iterations or self._iterations[source].is_used_up:
            self._iterations[source] = Iteration(self._fed[source])
        ends = self._time_fetch(steps, self._iterations[source])
        # None is the usual sign that there are no more batches.
        return lambda batch: ends(StopIteration() if batch is None else batch)
