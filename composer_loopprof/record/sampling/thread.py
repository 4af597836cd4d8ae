"""A thread that reads another thread's stack at random moments, with no signal and no ptrace.

A plain thread gets the GIL only where the loop lets go of it, so it blames the next torch operator for the
Python before it. This one shortens the interpreter's switch interval just ahead of each moment, so that the
loop hands the GIL over where it then is.

From then on it must keep the GIL until it has read the stack. Python hands the GIL over only between two
bytecodes, so that work is a chain of iterators over built-ins, in which no bytecode runs. Building a chain
does nothing; `list(chain)` runs it. The plain Python that it stands for is in a comment above each.
"""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

from ...calls import RawFrame
from .activity import Activity, OtherThreads, times_slept
from .deferred import deferred
from .switching import SwitchPolicy, switch_interval

# The mean time between two samples grows with the run's age. A short run gets enough of them, a run of a
# minute pays little, and in the end each doubling of the age adds 1,400: a week has about 16,000.
FIRST_INTERVAL_S, LATER_INTERVAL_S = 0.025, 1 / 3
_FIRST_SAMPLES, _LATER_SAMPLES = 75, 2_000

# As long as it may take to get the GIL at Python's default switch interval.
_EARLY_S = 0.006
_USUAL_SLEEPS = 2  # in one wait, beside one for each switch interval
_MOST_FRAMES = 300
_PR_SET_TIMERSLACK = 29

# A frame's code, the offset of its instruction and its globals. The frame itself would keep tensors alive.
_raw_frame = attrgetter("f_code", "f_lasti", "f_globals")


@dataclass(slots=True, eq=False)
class Sample:
    frames: list[RawFrame]  # innermost first
    # What else was read at that moment.
    place: list[Any]
    # The time that it stands for. It is 0 until the sample is complete.
    seconds: float = 0.0
    is_waiting: bool | None = None  # None if the system does not tell
    is_exact: bool = True  # false if it was taken where the thread let go of the GIL


class SamplingThread:
    """Samples the thread that creates it.

    Args:
        began: When the run began, by `time.monotonic()`. It may be moved while the thread runs.
        on_error: Is given the exception that ended the sampling.
        at_the_moment: Gives an iterator that is read together with the stack. It must run no Python code.
        afterwards: Is given each complete sample. It holds the GIL, so it must be quick.
        thinning: Makes samples this many times rarer.
        policy: That of an earlier thread on the same loop, so that this one need not learn it again.
    """

    def __init__(
        self,
        began: float,
        on_error: Callable[[Exception], None] = lambda error: None,
        at_the_moment: Callable[[Sample], Iterable[Any]] = lambda sample: (),
        afterwards: Callable[[Sample], None] = lambda sample: None,
        thinning: float = 1.0,
        policy: SwitchPolicy | None = None,
    ) -> None:
        self._on_error, self._at_the_moment, self._afterwards = on_error, at_the_moment, afterwards
        self.began, self._thinning, self._policy = began, thinning, policy or SwitchPolicy()
        self._target, self._activity = threading.get_ident(), Activity()
        self._native_target, self._other_threads = threading.get_native_id(), OtherThreads()
        self._random = random.Random()  # the job's own generator must not move
        self._stopped = threading.Lock()  # cheaper to wait for than an Event
        self._stopped.acquire()
        self._thread = threading.Thread(target=self._work, name="loopprof-stack sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, limit_s: float = 1.0) -> None:
        self._stopped.release()
        if self._thread.is_alive():
            self._thread.join(limit_s)

    def _work(self) -> None:
        if threading.get_native_id() == self._native_target:
            return  # gevent has made this a greenlet: it would see nothing, and block the job's signals
        if not can_sample():
            return
        try:
            _prepare_thread()
            with self._activity:
                self._sample_until_stopped()
        except Exception as error:
            self._on_error(error)
        finally:
            switch_interval.restore()

    def _interval_s(self, moment: float) -> float:
        return interval_s(moment - self.began) * self._thinning

    def _sample_until_stopped(self) -> None:
        # Anywhere in the first interval, so that a call shorter than that gets its share.
        now = time.monotonic()
        due = now + self._interval_s(now) * self._random.random()
        while True:
            # Threads that compete for the GIL would lose time by handing it to each other so often.
            is_exact = not self._other_threads.are_busy()
            if (moment := self._wait_for(due, is_exact)) is None:
                return
            due, cpu_before_s = moment, time.thread_time()
            sample = self._sample_at(moment, self._policy.switch_us)
            # A call that holds the GIL makes us late. We then find the loop just behind that call, and the
            # sample stands for every moment that has passed.
            now, seconds = max(moment, time.monotonic()), 0.0
            self._policy.waited(now - moment, cpu_s=time.thread_time() - cpu_before_s)
            sample.is_waiting = self._activity.is_waiting(late_s=now - moment)
            while due <= now:
                interval = self._interval_s(due)
                seconds += interval
                due += interval * self._random.uniform(0.5, 1.5)  # never in step with the loop
            sample.is_exact, sample.seconds = is_exact, seconds
            self._afterwards(sample)

    def _wait_for(self, due: float, is_exact: bool) -> float | None:
        """Sleeps until shortly before a sample. Gives the moment at which to take it, or None if stopped."""
        while True:
            began, sleeps = time.monotonic(), times_slept()
            switch_interval.hold(self._policy.held_us(began) if is_exact else None)
            wakes = max(began, due - _EARLY_S * is_exact)
            if self._stopped.acquire(timeout=wakes - began):
                return None
            now = time.monotonic()
            if not is_exact or now < due:
                return due
            if times_slept() - sleeps <= _USUAL_SLEEPS + (now - wakes) / sys.getswitchinterval():
                return due
            # Code that lets go of the GIL for an instant, as `torch.tensor` and pandas do, wakes us in vain
            # and starts our wait anew. So we missed that code, and are where the loop let go for longer.
            # This place gets none of that time. A switch interval shorter than the code's stretches cures it.
            self._policy.waited_in_vain(now - wakes, now)
            due = now + self._interval_s(now) * self._random.random()

    def _sample_at(self, due: float, switch_us: int) -> Sample:
        # In plain Python:
        #
        #     if there is time left:
        #         sleep until `due`, with the switch interval shortened
        #     read the stack into sample.frames
        #     do what `at_the_moment` asks for
        sample = Sample([], [])
        steps = chain(_read_stack(self._target, sample.frames), self._at_the_moment(sample))
        self._activity.watch()
        if (left := due - time.monotonic()) > 0:
            steps = chain(switch_interval.shortened(switch_us, left), steps)
        list(steps)  # built-ins only, so the GIL is kept from the end of the wait to the last of them
        return sample


def can_sample() -> bool:
    """Whether Python has its GIL. Without it, reading the frames of a running thread may crash."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def interval_s(age_s: float) -> float:
    """Gives the mean time between two samples in a run of this age."""
    return min(max(FIRST_INTERVAL_S, age_s / _FIRST_SAMPLES), max(LATER_INTERVAL_S, age_s / _LATER_SAMPLES))


def stack_of_thread(thread: int) -> list[RawFrame]:
    """Gives a thread's frames, innermost first."""
    frames: list[RawFrame] = []
    list(_read_stack(thread, frames))
    return frames


def running_frames() -> dict[int, FrameType]:
    """Gives each other thread's innermost frame. They keep tensors alive, so let go of them soon."""
    frames: dict[int, FrameType] = {}
    list(_without_collections(map(frames.update, deferred(sys._current_frames))))
    # This very frame refers to the dict. That cycle would keep all of them until a garbage collection.
    del frames[threading.get_ident()]
    return frames


def _read_stack(thread: int, frames: list[RawFrame]) -> Iterator[Any]:
    """Gives an iterator that puts a thread's frames into the list when it is read."""
    # In plain Python:
    #
    #     was_enabled = gc.isenabled()
    #     gc.disable()  # Python 3.11 can deadlock if a collection begins inside `_current_frames`
    #     frame = sys._current_frames().get(thread)
    #     while frame and len(frames) <= _MOST_FRAMES:
    #         frames.append((frame.f_code, frame.f_lasti, frame.f_globals))
    #         frame = frame.f_back
    #     if was_enabled:
    #         gc.enable()
    innermost = map(methodcaller("get", thread), deferred(sys._current_frames))
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back", _MOST_FRAMES)), getattr))
    return _without_collections(deferred(frames.extend, map(_raw_frame, outwards)))


def _without_collections(work: Iterator[Any]) -> Iterator[Any]:
    was_enabled: list[bool] = []
    return chain(
        map(was_enabled.append, deferred(gc.isenabled)),
        deferred(gc.disable),
        work,
        deferred(gc.enable, only_if=was_enabled),
    )


def leave_signals_to_the_job() -> None:
    """Keeps signals away from the calling thread. Under gevent that is the job's own, and stays as it is."""
    if sys.platform == "linux" and threading.get_native_id() != os.getpid():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _prepare_thread() -> None:
    leave_signals_to_the_job()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # wake on time
