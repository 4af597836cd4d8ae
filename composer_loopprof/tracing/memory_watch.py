"""Keeping a torch.profiler session from taking the job's memory, even within one step."""

import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import psutil
import torch

from ..background import BackgroundThread
from ..faults import Faults, ignoring
from ..record.signals import Interrupter

# Stopping a session takes six to seven times the memory that it has collected.
_GROWTH_AT_STOP = 8
# No session collects faster, so what grows faster is the job's.
_MOST_BYTES_PER_S = 300 * 10**6
_LOOK_EVERY_S = 0.05
_PACKAGE = str(Path(__file__).parents[1])


class MemoryWatch:
    """Calls `cut` on the training thread once stopping the session would take over `limit` bytes.

    It is made at the warm-up, in which it learns how much memory the job's steps take by themselves.
    If the loop is not on the main thread, nothing can interrupt a step, and the tracer asks `is_over`.
    """

    def __init__(self, limit: int, cut: Callable[[], None], faults: Faults) -> None:
        self.is_over = False
        self._limit, self._cut = limit, cut
        self._process = psutil.Process()
        self._training_thread = threading.get_ident()
        self._usual = self._private_bytes()
        self._started: float | None = None
        self._interrupter: Interrupter | None = None
        self._on_compile: Callable[..., None] | None = None
        self._thread = BackgroundThread("memory watch", faults, self._look, lambda: _LOOK_EVERY_S)
        self._thread.start()

    def start(self, cut_at_compile: Callable[[], None] | None) -> None:
        """Ends the warm-up. `cut_at_compile`, if given, is called when torch.compile begins to compile."""
        self._usual = max(self._usual, self._private_bytes())
        self._started = time.monotonic()
        is_compiling_job = "torch._dynamo" in sys.modules
        # Inside a compiled function, dynamo would compile the handler too.
        self._interrupter = Interrupter(
            torch.compiler.disable(self._interrupted) if is_compiling_job else self._interrupted
        )
        if cut_at_compile and is_compiling_job:

            def on_compile(*details: object) -> None:
                if threading.get_ident() == self._training_thread and _may_stop_here():
                    cut_at_compile()

            self._on_compile = torch._dynamo.callback_handler.register_start_callback(on_compile)

    def stop(self) -> None:
        self._thread.stop()
        if self._interrupter:
            self._interrupter.close()
        if self._on_compile:
            # A new list, because dynamo may be going through the old one just now.
            handler = torch._dynamo.callback_handler
            handler.start_callbacks = [f for f in handler.start_callbacks if f is not self._on_compile]

    def _private_bytes(self) -> int:
        """Leaves out mapped files and the batches that workers share."""
        with ignoring(OSError, psutil.Error):
            memory = self._process.memory_info()
            return int(memory.rss - getattr(memory, "shared", 0))
        return 0

    def _look(self) -> None:
        if self._started is None:
            self._usual = max(self._usual, self._private_bytes())
            return
        possible = _MOST_BYTES_PER_S * (time.monotonic() - self._started)
        collected = min(self._private_bytes() - self._usual, possible)
        if self._usual and _GROWTH_AT_STOP * collected > self._limit:
            self.is_over = True
            if self._interrupter:
                self._interrupter.interrupt()

    def _interrupted(self, frame: FrameType | None) -> None:
        is_in_our_code = frame is None or frame.f_code.co_filename.startswith(_PACKAGE)
        if self.is_over and not is_in_our_code and _may_stop_here():  # if not, the next look asks again
            self._cut()


def _may_stop_here() -> bool:
    """Autograd puts the session back when a backward ends, and a stop would spoil a CUDA graph's capture."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return torch._C._current_graph_task_id() == -1 and not is_capturing
