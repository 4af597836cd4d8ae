"""What Linux tells about the threads of this process. Elsewhere, nothing is known."""

import os
import sys
import threading
import time
from contextlib import suppress

if sys.platform == "linux":
    import resource

_LOOK_EVERY_S = 0.2
_BUSY_SHARE = 0.3
# A sample that is this late was kept waiting by a call that holds the GIL.
_LATE_S = 0.02


class Activity:
    """Tells whether the thread that created it computes or waits. Only Linux tells."""

    def __init__(self) -> None:
        self._thread = threading.get_native_id()
        self._status: int | None = None
        self._cpu_at_last_sample = self._cpu_before = self._before = 0.0

    def __enter__(self) -> None:
        with suppress(OSError):
            self._status = os.open(f"/proc/self/task/{self._thread}/stat", os.O_RDONLY)

    def __exit__(self, *exception: object) -> None:
        if self._status is not None:
            with suppress(OSError):
                os.close(self._status)

    def watch(self) -> None:
        self._cpu_at_last_sample = self._cpu_before
        if self._status is not None:
            with suppress(OSError):
                self._cpu_before, self._before = _cpu_s(self._thread), time.monotonic()

    def is_waiting(self, late_s: float) -> bool | None:
        if self._status is None:
            return None
        try:
            cpu_s = _cpu_s(self._thread)
            if cpu_s - self._cpu_before > 0.9 * (time.monotonic() - self._before):
                return False
            # After such a call, the thread may wait its turn behind all the threads that it held up.
            if _LATE_S < late_s < 2 * (cpu_s - self._cpu_at_last_sample):
                return False
            # Reading frees the GIL, so a thread that waited only for us is running again.
            return os.pread(self._status, 100, 0).rpartition(b") ")[2][:1] != b"R"
        except OSError:
            return None


class OtherThreads:
    """Tells whether the job's Python threads, apart from the one that created it, compute much."""

    def __init__(self) -> None:
        self._own = threading.get_native_id()
        self._cpu_before: dict[int, float] = {}
        self._before = float("-inf")
        self._are_busy = False

    def are_busy(self) -> bool:
        elapsed = time.monotonic() - self._before
        if elapsed > _LOOK_EVERY_S and sys.platform == "linux":
            cpu = {}
            for thread in threading.enumerate():
                # A dummy stands for a native thread, such as autograd's, which seldom needs the GIL.
                is_jobs = not thread.name.startswith(("loopprof-", "Dummy-"))
                if is_jobs and thread.native_id and thread.native_id != self._own:
                    with suppress(OSError):  # it has just ended
                        cpu[thread.native_id] = _cpu_s(thread.native_id)
            used_s = sum(seconds - self._cpu_before.get(thread, 0) for thread, seconds in cpu.items())
            self._are_busy = used_s > _BUSY_SHARE * elapsed
            self._cpu_before, self._before = cpu, time.monotonic()
        return self._are_busy


def times_slept() -> int:
    """Counts how often the calling thread has gone to sleep. Only Linux tells."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0


def _cpu_s(native_id: int) -> float:
    # The kernel's number for the thread's clock. `pthread_getcpuclockid` may crash if the thread has ended.
    return time.clock_gettime(~native_id << 3 | 6)
