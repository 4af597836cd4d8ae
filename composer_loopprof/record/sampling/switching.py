"""Python's switch interval: how long a thread waits for the GIL before it makes the holder hand it over."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from .deferred import deferred

# The switch intervals that we set, from the most exact to the cheapest. No job is likely to set these odd
# values, so they are known to be ours. `SwitchPolicy` chooses among them.
_SPINNING_US, _SLEEPING_US, _SPARING_US = _SWITCH_INTERVALS_US = 2, 11, 301
_LONG_SPIN_S, _MOST_SPUN_S = 0.0005, 0.00005
_MOST_LATE_S, _MOST_CPU_S = 0.001, 0.0005
# After a wait in vain, the interval stays short for this many times as long. So 1% of a run may be missed.
_HELD_PER_WAIT = 100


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
        self._held_us, self._held_until = _SPARING_US, 0.0

    def held_us(self, now: float) -> int | None:
        """Gives the switch interval for the time between two samples, or None for the job's own."""
        return self._held_us if now < self._held_until else None

    def waited_in_vain(self, seconds: float, now: float) -> None:
        """Shortens the interval between samples for a while, and further if it was short already."""
        self._held_us = _SLEEPING_US if self.held_us(now) else _SPARING_US
        self._held_until = max(self._held_until, now + _HELD_PER_WAIT * seconds)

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


class _SwitchInterval:
    """The interpreter's switch interval, which all samplers of a process share. The job's own value stays."""

    def __init__(self) -> None:
        self._usual_us = round(sys.getswitchinterval() * 1e6)
        self._is_short = {1e-6 * microseconds for microseconds in _SWITCH_INTERVALS_US}.__contains__
        self._held_us: int | None = None
        self.is_left_alone = False

    def hold(self, microseconds: int | None) -> None:
        """Keeps the interval this short between samples. With None, it is the job's own."""
        if microseconds and not self.is_left_alone:
            current = self._read()
            self._held_us = min(microseconds, self._usual_us)
            list(self._set(self._held_us, if_it=current.__eq__))
        elif self._held_us:
            self.restore()

    def shortened(self, microseconds: int, seconds: float) -> Iterator[Any]:
        """Gives an iterator that sleeps when it is read, and then gets the GIL at once."""
        if self.is_left_alone:
            return deferred(time.sleep, seconds)
        current = self._read()
        # In plain Python, where the conditions keep a value that the job sets meanwhile:
        #
        #     if sys.getswitchinterval() == current:
        #         sys.setswitchinterval(microseconds / 1e6)
        #     time.sleep(seconds)
        #     if sys.getswitchinterval() is one of ours:
        #         sys.setswitchinterval(held or usual)
        shorten = self._set(microseconds, if_it=current.__eq__)
        lengthen = self._set(self._held_us or self._usual_us, if_it=self._is_short)
        return chain(shorten, deferred(time.sleep, seconds), lengthen)

    def restore(self) -> None:
        self._held_us = None
        list(self._set(self._usual_us, if_it=self._is_short))

    def _read(self) -> float:
        """Gives the present interval, and notes it if it is the job's."""
        current = sys.getswitchinterval()
        if not self._is_short(current):
            self._usual_us = round(current * 1e6)
        return current

    @staticmethod
    def _set(microseconds: int, if_it: Callable[[float], bool]) -> Iterator[Any]:
        """Gives an iterator for `if if_it(sys.getswitchinterval()): sys.setswitchinterval(...)`."""
        seconds = (microseconds + 0.5) / 1e6  # it is rounded down
        return deferred(sys.setswitchinterval, seconds, only_if=map(if_it, deferred(sys.getswitchinterval)))


switch_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=switch_interval.restore)


@contextmanager
def usual_switch_interval() -> Iterator[None]:
    """Keeps samplers from spinning for the GIL, in a block whose long calls will not give it up."""
    try:
        switch_interval.is_left_alone = True
        switch_interval.restore()
        yield
    finally:
        switch_interval.is_left_alone = False
