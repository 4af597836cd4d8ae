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
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

# The mean time between two samples at first. It then grows with the run's age, so that each doubling of
# that age adds the same number of samples, and a week's run has about 20,000.
FIRST_INTERVAL_S = 0.02
SAMPLES_PER_AGE = 2_000

# Any shorter, and waiting for the GIL becomes spinning.
_SHORT_SWITCH_US = 20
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
        self._target, self._activity = threading.get_ident(), _Activity()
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

    def _interval_s(self) -> float:
        return max(FIRST_INTERVAL_S, (time.monotonic() - self._began) / SAMPLES_PER_AGE) * self._thinning

    def _sample_until_stopped(self) -> None:
        # As if it had been running before, so that a call shorter than the interval gets its share.
        due = time.monotonic() + self._interval_s() * self._random.random()
        covered = due - self._interval_s()
        while True:
            # Early by as long as it may take to get the GIL at the usual switch interval.
            lead = min(sys.getswitchinterval() + 0.0005, _LONGEST_LEAD_S)
            if self._stopped.acquire(timeout=max(0.0, due - lead - time.monotonic())):
                return
            sample = self._sample_at(due)
            # A call that holds the GIL makes us late, and then we find the loop just behind that call.
            now = time.monotonic()
            sample.is_waiting = self._activity.is_waiting()
            sample.seconds, covered = max(now - covered, 1e-6), now
            self._afterwards(sample)
            due = now + self._interval_s() * self._random.uniform(0.5, 1.5)  # never in step with the loop

    def _sample_at(self, due: float) -> Sample:
        sample = Sample([], [])
        steps = chain(_read_stack(self._target, sample.frames), self._at_the_moment(sample))
        self._activity.watch()
        if (left := due - time.monotonic()) > 0:
            steps = chain(_switch_interval.shortened_for(left), steps)
        list(steps)  # built-ins only, so the GIL is kept from the end of the wait to the last of them
        return sample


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
        self._is_short = (1e-6 * _SHORT_SWITCH_US).__eq__

    def shortened_for(self, seconds: float) -> Iterator[Any]:
        """Gives an iterator that sleeps when it is read, and then gets the GIL at once."""
        current = sys.getswitchinterval()
        if not self._is_short(current):
            self._usual_us = round(current * 1e6)
        shorten = self._set(_SHORT_SWITCH_US, if_it=current.__eq__)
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


class _Activity:
    """Tells whether the thread that created it computes or waits. Only Linux tells."""

    def __init__(self) -> None:
        self._path = f"/proc/self/task/{threading.get_native_id()}/stat"
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident()) if sys.platform == "linux" else 0
        self._status: int | None = None
        self._cpu_before = self._before = 0.0

    def __enter__(self) -> None:
        with suppress(OSError):
            self._status = os.open(self._path, os.O_RDONLY)

    def __exit__(self, *exception: object) -> None:
        if self._status is not None:
            with suppress(OSError):
                os.close(self._status)

    def watch(self) -> None:
        if self._status is not None:
            with suppress(OSError):
                self._cpu_before, self._before = time.clock_gettime(self._cpu_clock), time.monotonic()

    def is_waiting(self) -> bool | None:
        if self._status is None:
            return None
        try:
            cpu_s = time.clock_gettime(self._cpu_clock) - self._cpu_before
            if cpu_s > 0.9 * (time.monotonic() - self._before):
                return False
            # Reading frees the GIL, so a thread that waited only for us is running again.
            return os.pread(self._status, 100, 0).rpartition(b") ")[2][:1] != b"R"
        except OSError:
            return None


def _prepare_thread() -> None:
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the job's threads
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # wake on time
