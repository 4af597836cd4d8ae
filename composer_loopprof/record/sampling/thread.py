"""A thread that reads another thread's stack at random moments, with no signal and no ptrace.

A plain thread gets the GIL only where the loop lets go of it, so it blames the next torch operator for the
Python before it. This one shortens the interpreter's switch interval just ahead of each moment, so that the
loop hands the GIL over where it then is.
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
from itertools import accumulate, chain, compress, count, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

from .activity import Activity, OtherThreads

# The mean time between two samples grows with the run's age. A short run gets enough of them, a run of a
# minute pays little, and after that each doubling of the age adds 1,400: a week has about 18,000.
FIRST_INTERVAL_S, LATER_INTERVAL_S = 0.025, 0.1
_FIRST_SAMPLES, _LATER_SAMPLES = 200, 2_000

# A longer short interval misses short stretches of Python, and with a shorter one the wait never sleeps.
# Waiting for the GIL wakes the thread once in each switch interval. Where calls hold it for long, that adds
# up, so the longer interval takes over while samples are this late on average, and cost this much CPU time.
# No job is likely to set these odd values, so they are known to be ours.
_SHORT_SWITCH_US, _SPARING_SWITCH_US = 11, 301
_MOST_LATE_S, _MOST_CPU_S = 0.001, 0.0005
_LONGEST_LEAD_S = 0.006
_MOST_FRAMES = 300
_PR_SET_TIMERSLACK = 29

# A frame's code, the offset of its instruction and its globals. The frame itself would keep tensors alive.
RawFrame = tuple[CodeType, int, dict[str, Any]]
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
        began: When the run began, by `time.monotonic()`.
        on_error: Is given the exception that ended the sampling.
        at_the_moment: Gives an iterator that is read together with the stack. It must run no Python code.
        afterwards: Is given each complete sample. It holds the GIL, so it must be quick.
        thinning: Makes samples this many times rarer.
    """

    def __init__(
        self,
        began: float,
        on_error: Callable[[Exception], None] = lambda error: None,
        at_the_moment: Callable[[Sample], Iterable[Any]] = lambda sample: (),
        afterwards: Callable[[Sample], None] = lambda sample: None,
        thinning: float = 1.0,
    ) -> None:
        self._on_error, self._at_the_moment, self._afterwards = on_error, at_the_moment, afterwards
        self._began, self._thinning = began, thinning
        self._target, self._activity = threading.get_ident(), Activity()
        self._other_threads = OtherThreads()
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
        try:
            _prepare_thread()
            with self._activity:
                self._sample_until_stopped()
        except Exception as error:
            self._on_error(error)
        finally:
            _switch_interval.restore()

    def _interval_s(self, moment: float) -> float:
        return interval_s(moment - self._began) * self._thinning

    def _sample_until_stopped(self) -> None:
        # Anywhere in the first interval, so that a call shorter than that gets its share.
        now = time.monotonic()
        due = now + self._interval_s(now) * self._random.random()
        late_s = 0.0
        for taken in count(10):  # so that the first few samples decide nothing
            # Threads that compete for the GIL would lose time by handing it to each other so often.
            is_exact = not self._other_threads.are_busy()
            # Early by as long as it may take to get the GIL at the usual switch interval.
            lead = min(sys.getswitchinterval() + 0.0005, _LONGEST_LEAD_S) if is_exact else 0.0
            if self._stopped.acquire(timeout=max(0.0, due - lead - time.monotonic())):
                return
            is_costly = late_s > _MOST_LATE_S * taken and time.thread_time() > _MOST_CPU_S * taken
            sample = self._sample_at(due, _SPARING_SWITCH_US if is_costly else _SHORT_SWITCH_US)
            # A call that holds the GIL makes us late. We then find the loop just behind that call, and the
            # sample stands for every moment that has passed.
            now, seconds = max(due, time.monotonic()), 0.0
            late_s += now - due
            sample.is_waiting = self._activity.is_waiting(late_s=now - due)
            while due <= now:
                interval = self._interval_s(due)
                seconds += interval
                due += interval * self._random.uniform(0.5, 1.5)  # never in step with the loop
            sample.is_exact, sample.seconds = is_exact, seconds
            self._afterwards(sample)

    def _sample_at(self, due: float, switch_us: int) -> Sample:
        sample = Sample([], [])
        steps = chain(_read_stack(self._target, sample.frames), self._at_the_moment(sample))
        self._activity.watch()
        if (left := due - time.monotonic()) > 0:
            steps = chain(_switch_interval.shortened(switch_us, left), steps)
        list(steps)  # built-ins only, so the GIL is kept from the end of the wait to the last of them
        return sample


def interval_s(age_s: float) -> float:
    """Gives the mean time between two samples in a run of this age."""
    return min(max(FIRST_INTERVAL_S, age_s / _FIRST_SAMPLES), max(LATER_INTERVAL_S, age_s / _LATER_SAMPLES))


def deferred(
    function: Callable[..., Any], *arguments: Any, only_if: Iterable[Any] = (True,)
) -> Iterator[Any]:
    """Gives an iterator that makes the call when it is read."""
    return starmap(function, compress([arguments], only_if))


def _read_stack(thread: int, frames: list[RawFrame]) -> Iterator[Any]:
    """Gives an iterator that puts a thread's frames into the list when it is read."""
    innermost = map(methodcaller("get", thread), deferred(sys._current_frames))
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back", _MOST_FRAMES)), getattr))
    # Python 3.11 can deadlock if a collection begins inside `_current_frames`.
    collects: list[bool] = []
    return chain(
        map(collects.append, deferred(gc.isenabled)),
        deferred(gc.disable),
        deferred(frames.extend, map(_raw_frame, outwards)),
        deferred(gc.enable, only_if=collects),
    )


class _SwitchInterval:
    """The interpreter's switch interval, which all samplers of a process share. The job's own value stays."""

    def __init__(self) -> None:
        self._usual_us = round(sys.getswitchinterval() * 1e6)
        self._is_short = {1e-6 * _SHORT_SWITCH_US, 1e-6 * _SPARING_SWITCH_US}.__contains__

    def shortened(self, microseconds: int, seconds: float) -> Iterator[Any]:
        """Gives an iterator that sleeps when it is read, and then gets the GIL at once."""
        current = sys.getswitchinterval()
        if not self._is_short(current):
            self._usual_us = round(current * 1e6)
        shorten = self._set(microseconds, if_it=current.__eq__)
        return chain(shorten, deferred(time.sleep, seconds), self._set(self._usual_us, if_it=self._is_short))

    def restore(self) -> None:
        list(self._set(self._usual_us, if_it=self._is_short))

    @staticmethod
    def _set(microseconds: int, if_it: Callable[[float], bool]) -> Iterator[Any]:
        seconds = (microseconds + 0.5) / 1e6  # it is rounded down
        return deferred(sys.setswitchinterval, seconds, only_if=map(if_it, deferred(sys.getswitchinterval)))


_switch_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switch_interval.restore)


def _prepare_thread() -> None:
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the job's threads
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # wake on time
