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
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

from ...calls import RawFrame
from .activity import Activity, OtherThreads, times_slept

# The mean time between two samples grows with the run's age. A short run gets enough of them, a run of a
# minute pays little, and in the end each doubling of the age adds 1,400: a week has about 16,000.
FIRST_INTERVAL_S, LATER_INTERVAL_S = 0.025, 1 / 3
_FIRST_SAMPLES, _LATER_SAMPLES = 75, 2_000

# The switch intervals that we set, from the most exact to the cheapest. No job is likely to set these odd
# values, so they are known to be ours. `SwitchPolicy` chooses among them.
_SPINNING_US, _SLEEPING_US, _SPARING_US = _SWITCH_INTERVALS_US = 2, 11, 301
_LONG_SPIN_S, _MOST_SPUN_S = 0.0005, 0.00005
_MOST_LATE_S, _MOST_CPU_S = 0.001, 0.0005
_MOST_EARLY_S = 0.006
_USUAL_SLEEPS = 4  # in one wait, beside one for each switch interval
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
        policy: "SwitchPolicy | None" = None,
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
            _switch_interval.restore()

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
            cpu_before_s = time.thread_time()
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
        # Early by as long as it may take to get the GIL at the usual switch interval.
        early_s = min(sys.getswitchinterval() + 0.0005, _MOST_EARLY_S) if is_exact else 0.0
        sleeps = times_slept()
        if self._stopped.acquire(timeout=max(0.0, due - early_s - time.monotonic())):
            return None
        now = time.monotonic()
        if not is_exact or now < due:
            return due
        # Code that lets go of the GIL for an instant, as pandas does, wakes us in vain and starts our wait
        # anew. We got it where the loop let go for longer, so this place would be blamed for that code.
        waited = now - due + early_s
        was_woken_in_vain = times_slept() - sleeps > _USUAL_SLEEPS + waited / sys.getswitchinterval()
        return now + self._random.uniform(0, min(waited, FIRST_INTERVAL_S)) if was_woken_in_vain else due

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
            steps = chain(_switch_interval.shortened(switch_us, left), steps)
        list(steps)  # built-ins only, so the GIL is kept from the end of the wait to the last of them
        return sample


class SwitchPolicy:
    """Chooses how long a sample waits before it asks for the GIL. The limits are means over all samples.

    The shortest wait never sleeps, so it catches stretches of Python that end while a thread would wake. But
    it burns a core if the loop is slow to answer. The next one still wakes once in each interval, which adds
    up where calls hold the GIL for long.
    """

    def __init__(self) -> None:
        self.switch_us = _SPINNING_US
        self._samples = 10  # so that the first few decide little
        self._late_s = self._spun_s = self._cpu_s = 0.0

    def waited(self, seconds: float, cpu_s: float) -> None:
        self._samples += 1
        self._cpu_s += cpu_s
        self._late_s += seconds
        if self.switch_us == _SPINNING_US and seconds > _LONG_SPIN_S:
            self._spun_s += seconds
        if self._spun_s <= _MOST_SPUN_S * self._samples:
            self.switch_us = _SPINNING_US
        elif self._late_s > _MOST_LATE_S * self._samples and self._cpu_s > _MOST_CPU_S * self._samples:
            self.switch_us = _SPARING_US
        else:
            self.switch_us = _SLEEPING_US


def can_sample() -> bool:
    """Whether Python has its GIL. Without it, reading the frames of a running thread may crash."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def interval_s(age_s: float) -> float:
    """Gives the mean time between two samples in a run of this age."""
    return min(max(FIRST_INTERVAL_S, age_s / _FIRST_SAMPLES), max(LATER_INTERVAL_S, age_s / _LATER_SAMPLES))


def deferred(
    function: Callable[..., Any], *arguments: Any, only_if: Iterable[Any] = (True,)
) -> Iterator[Any]:
    """Gives an iterator for `if next(only_if): yield function(*arguments)`, which runs when it is read."""
    return starmap(function, compress([arguments], only_if))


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


class _SwitchInterval:
    """The interpreter's switch interval, which all samplers of a process share. The job's own value stays."""

    def __init__(self) -> None:
        self._usual_us = round(sys.getswitchinterval() * 1e6)
        self._is_short = {1e-6 * microseconds for microseconds in _SWITCH_INTERVALS_US}.__contains__
        self.is_left_alone = False

    def shortened(self, microseconds: int, seconds: float) -> Iterator[Any]:
        """Gives an iterator that sleeps when it is read, and then gets the GIL at once."""
        if self.is_left_alone:
            return deferred(time.sleep, seconds)
        current = sys.getswitchinterval()
        if not self._is_short(current):
            self._usual_us = round(current * 1e6)
        # In plain Python, where the conditions keep a value that the job sets meanwhile:
        #
        #     if sys.getswitchinterval() == current:
        #         sys.setswitchinterval(microseconds / 1e6)
        #     time.sleep(seconds)
        #     if sys.getswitchinterval() is one of ours:
        #         sys.setswitchinterval(usual)
        shorten = self._set(microseconds, if_it=current.__eq__)
        return chain(shorten, deferred(time.sleep, seconds), self._set(self._usual_us, if_it=self._is_short))

    def restore(self) -> None:
        list(self._set(self._usual_us, if_it=self._is_short))

    @staticmethod
    def _set(microseconds: int, if_it: Callable[[float], bool]) -> Iterator[Any]:
        """Gives an iterator for `if if_it(sys.getswitchinterval()): sys.setswitchinterval(...)`."""
        seconds = (microseconds + 0.5) / 1e6  # it is rounded down
        return deferred(sys.setswitchinterval, seconds, only_if=map(if_it, deferred(sys.getswitchinterval)))


_switch_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switch_interval.restore)


@contextmanager
def usual_switch_interval() -> Iterator[None]:
    """Keeps samplers from spinning for the GIL, in a block whose long calls will not give it up."""
    try:
        _switch_interval.is_left_alone = True
        _switch_interval.restore()
        yield
    finally:
        _switch_interval.is_left_alone = False


def leave_signals_to_the_job() -> None:
    """Keeps signals away from the calling thread. Under gevent that is the job's own, and stays as it is."""
    if sys.platform == "linux" and threading.get_native_id() != os.getpid():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _prepare_thread() -> None:
    leave_signals_to_the_job()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # wake on time
