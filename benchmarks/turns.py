"""Two jobs that take turns on the machine, so that both meet the same noise.

A shared machine's speed can halve for a tenth of a second or for a minute, which drowns a cost of 1% in jobs
that run one after the other. So each job gets a process, and all its threads and children stand still while
the other has its turn. `time.monotonic` stands still too, so what goes by that clock keeps its rate.
"""

import itertools
import multiprocessing
import os
import signal
import time
from contextlib import suppress

import psutil

TURN_S = 0.04

_context = multiprocessing.get_context("forkserver")
_swapped = itertools.cycle([False, True])
# In a job's process: its pipe, and the seconds for which it has stood still.
_pipe = _stopped_s = None


def own_time():
    """Reads a clock that runs only during this job's turns. In any other process it is `perf_counter`."""
    while _stopped_s is not None:
        stopped_s, now = _stopped_s.value, time.perf_counter()
        if stopped_s == _stopped_s.value:  # no turn has ended in between
            return now - stopped_s
    return time.perf_counter()


def line_up():
    """Waits until both jobs have prepared themselves. The turns begin there."""
    if _pipe is not None:
        _pipe.send(None)
        _pipe.recv()


def in_turns(first, second):
    """Returns what two functions return. Each must call `line_up` once, and be timed by `own_time`.

    Every other call lets the second one begin, so that over the rounds neither gains by its place.
    """
    return _in_order(second, first)[::-1] if next(_swapped) else _in_order(first, second)


def _in_order(first, second):
    _context.set_forkserver_preload(["torch", "composer"])
    jobs = [_Job(first), _Job(second)]
    cores = os.sched_getaffinity(0)
    try:
        for job in jobs:
            job.pipe.recv()
            job.stop()
            job.pipe.send(None)
        os.sched_setaffinity(0, {max(cores)})  # so that both jobs wake on the same other core
        results = {}
        while waiting := [job for job in jobs if job not in results]:
            for job in waiting:
                job.resume()
                if job.pipe.poll(TURN_S if len(waiting) > 1 else None):
                    results[job] = job.pipe.recv()
                job.stop()
        return [results[job] for job in jobs]
    finally:
        os.sched_setaffinity(0, cores)
        for job in jobs:
            job.end()


def ratio(job, base):
    """Gives the seconds that `job` returns, over those of `base`."""
    seconds, base_s = in_turns(job, base)
    return seconds / base_s


class _Job:
    def __init__(self, function):
        self.pipe, theirs = _context.Pipe()
        self._stopped_s = _context.RawValue("d")
        self._process = _context.Process(target=_run, args=(function, theirs, self._stopped_s))
        self._process.start()
        theirs.close()
        self._family = [psutil.Process(self._process.pid)]

    def stop(self):
        self._signal(signal.SIGSTOP)
        self._stopped_at = time.perf_counter()
        self._family[1:] = self._family[0].children(recursive=True)
        self._signal(signal.SIGSTOP)

    def resume(self):
        self._stopped_s.value += time.perf_counter() - self._stopped_at
        self._signal(signal.SIGCONT)

    def end(self):
        self._signal(signal.SIGKILL)
        self._process.join()

    def _signal(self, number):
        for process in self._family:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)


def _run(function, pipe, stopped_s):
    global _pipe, _stopped_s
    _pipe, _stopped_s = pipe, stopped_s
    time.monotonic = own_time
    pipe.send(function())
    pipe.recv()  # until it is ended, so that its exit takes no time from the other
