"""Giving back the memory that cycles have freed, which glibc would keep."""

import ctypes
import sys

import psutil

from ..faults import ignoring

_SLACK_BYTES = 10 * 10**6
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class HeapTrimmer:
    """Holds the process to its size after the second cycle.

    Each session frees all that it took, but leaves other holes in the heap, so the pages in use keep growing.
    Trimming takes time, and so does touching those pages again. So it is done only when they have grown.
    """

    def __init__(self) -> None:
        self._cycles = self._usual_bytes = 0

    def cycle_ended(self) -> None:
        self._cycles += 1
        if _trim is None or self._cycles < 2:
            return
        with ignoring(OSError, psutil.Error):  # the job may have no file descriptor to spare
            resident = psutil.Process().memory_info().rss
            self._usual_bytes = self._usual_bytes or resident
            if resident > self._usual_bytes + _SLACK_BYTES:
                _trim(0)
