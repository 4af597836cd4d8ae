"""A job's life outside its calls: from the process's start to the first, and from the last to its end."""

import atexit
import os
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ..faults import ignoring
from ..store import frames
from ..store.schema import Chunk, Event, StartUp
from . import clock

# What importing one module may take without bytecode. With it, it is about a fifth of this.
_IMPORT_S = 0.01
# These run one job after another, so their process is older than the job.
_SHELLS = ("ipykernel", "_pytest")

_EXIT_PATIENCE_S = 1.0


@dataclass(frozen=True)
class _CallEnd:
    time: float  # by time.monotonic
    record: Path | None  # None if it cannot be added to at the exit
    origin: int  # of that record's times


# Each process's latest, by its id: a forked child inherits this.
_call_ends: dict[int, _CallEnd] = {}


def note_call_ended(record: Path | None, origin: int) -> None:
    if not _call_ends:
        atexit.register(_record_exit)
    _call_ends[os.getpid()] = _CallEnd(time.monotonic(), record if _owns_process() else None, origin)


def note_call_began() -> None:
    """Leaves the record to its writer, in case the process exits in this call."""
    if end := _call_ends.get(os.getpid()):
        _call_ends[os.getpid()] = replace(end, record=None)


def _record_exit() -> None:
    """Adds the process's end to its last record, so that what came after the loop is accounted for."""
    end = _call_ends.get(os.getpid())
    if end is None or (record := end.record) is None:
        return
    chunk = Chunk(events=[Event("exit", (clock.now() - end.origin) / 1e9)])

    def append() -> None:
        with ignoring(OSError):
            if record.exists():
                frames.append(record, chunk)

    writer = threading.Thread(target=append, name="loopprof-exit", daemon=True)  # the storage may hang
    with ignoring(RuntimeError):  # Python 3.12 starts no thread at exit
        writer.start()
        writer.join(_EXIT_PATIENCE_S)


def _owns_process() -> bool:
    """Whether the job is all that this process does, as opposed to a notebook, a prompt or a test runner."""
    return not hasattr(sys, "ps1") and not any(name in sys.modules for name in _SHELLS)


def start_up(profiler_made: float) -> StartUp:
    """Describes the time before an attempt. `profiler_made` is a reading of `time.monotonic`."""
    now, ended = time.monotonic(), _call_ends.get(os.getpid())
    if ended is None and _owns_process():
        with ignoring(psutil.Error, OSError):
            age = _age(psutil.Process())
            since_made = min(age, now - profiler_made)
            return StartUp(age - since_made, since_made, min(age, _ordinary_imports_s()))
    return StartUp(0.0, now - max(profiler_made, ended.time if ended else profiler_made), None)


def _age(process: psutil.Process) -> float:
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux gives the time of its boot in whole seconds only
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - process.create_time() + psutil.boot_time())
    return max(0.0, time.time() - process.create_time())


def _ordinary_imports_s() -> float:
    """Estimates how much of the time so far imports can explain. They keep a core busy, or wait for one."""
    busy_s, waits_per_second = time.process_time(), 0.0
    with ignoring(OSError, ValueError, ZeroDivisionError):
        running, waiting, _ = map(int, Path("/proc/self/schedstat").read_text().split())
        waits_per_second = waiting / running
    return min(busy_s, _IMPORT_S * len(sys.modules)) * (1 + waits_per_second)
