"""A job's life outside its calls: from the process's start to the first, and from the last to its end."""

import atexit
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ..background import BackgroundThread
from ..faults import Faults, ignoring
from ..store import frames
from ..store.communication import Line
from ..store.schema import Chunk, Event, StartUp
from . import clock
from .errors import describe
from .memory.failures import failed_allocation

# What importing one module may take without bytecode. With it, it is about a fifth of this.
_IMPORT_S = 0.01
# These run one job after another, so their process is older than the job.
_SHELLS = ("ipykernel", "_pytest")

_EXIT_TIMEOUT_S = 1.0


@dataclass(frozen=True)
class _LatestEnd:
    time: float  # by time.monotonic
    record: Path | None  # None if it cannot be added to at the exit
    origin: int  # of that record's times
    explain: Callable[[], None] | None  # prints what the record says of a lack of memory


# Each process's latest, by its id: a forked child inherits this.
_call_ends: dict[int, _LatestEnd] = {}
# The seconds that each of the script's lines has taken before the first call, where those are watched.
start_up_lines: defaultdict[Line, float] = defaultdict(float)
# Each is called as a call begins.
call_watchers: list[Callable[[], None]] = []


def note_call_ended(record: Path | None, origin: int, explain: Callable[[], None] | None) -> None:
    """Notes a call's end. If a lack of memory ends the process, `explain` runs once, after the traceback."""
    if not _call_ends:
        atexit.register(_record_exit)
    if explain and failed_allocation(uncaught_error()):  # the call has lasted until the exit
        explain()
        explain = None
    _call_ends[os.getpid()] = _LatestEnd(
        time.monotonic(), record if _owns_process() else None, origin, explain
    )


def has_recorded() -> bool:
    """Tells whether a call has ended in this process."""
    return os.getpid() in _call_ends


def note_call_began() -> None:
    """Leaves the record to its writer, in case the process exits in this call."""
    for watcher in call_watchers:
        watcher()
    if end := _call_ends.get(os.getpid()):
        _call_ends[os.getpid()] = replace(end, record=None, explain=None)


def _record_exit() -> None:
    """Adds the process's end to its last record, so that what came after the loop is accounted for."""
    if (end := _call_ends.get(os.getpid())) is None:
        return
    is_readable = end.record is None or _append_exit(end.record, end.origin)
    if end.explain and is_readable and failed_allocation(uncaught_error()):
        end.explain()


def _append_exit(record: Path, origin: int) -> bool:
    """Returns False if the storage hangs."""
    details = {} if (error := uncaught_error()) is None else {"error": describe(error)}
    chunk = Chunk(events=[Event("exit", (clock.now() - origin) / 1e9, details=details)])

    def append() -> None:
        with ignoring(OSError):
            if record.exists():
                frames.append(record, chunk)

    with ignoring(RuntimeError):  # Python 3.12 starts no thread at exit
        return BackgroundThread("exit", Faults()).run(append, _EXIT_TIMEOUT_S)
    return True


def uncaught_error() -> BaseException | None:
    """Returns the exception that is ending the process, for a function that runs at exit."""
    return getattr(sys, "last_value", None) if _owns_process() else None


def command_id() -> str:
    """Returns an id that the children of one multiprocessing parent share, and else an empty one."""
    with ignoring(psutil.Error):
        if (parent := multiprocessing.parent_process()) and _owns_process():
            return f"{parent.pid}-{psutil.Process(parent.pid).create_time():.2f}"
    return ""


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
            line, seconds = max(list(start_up_lines.items()), key=lambda item: item[1], default=(None, 0))
            return StartUp(age - since_made, since_made, min(age, _ordinary_imports_s()), line, seconds)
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
