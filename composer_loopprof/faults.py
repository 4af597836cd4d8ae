"""How the profiler fails: one warning per kind of fault, and training goes on."""

import io
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from .masking import masked_text
from .text import printable

# Logging, because `-W error` would turn `warnings.warn` into an exception inside the loop.
log = logging.getLogger("composer_loopprof")

_PRINT_WITHIN_S = 1.0
_KERNEL_ERROR = re.compile(
    r"(CUDA|HIP) error: .*(assert|illegal|misaligned|launch failure|timed out|uncorrectable|hardware stack)"
)


class Faults:
    """Warns of each topic once. The warnings wait in `unsaved` until the record takes them."""

    def __init__(self) -> None:
        self.unsaved: deque[str] = deque()
        self.seen: dict[str, str] = {}

    def warn(self, topic: str, message: str, unmasked: object = None) -> None:
        """Logs a message with its secrets masked. `unmasked` is a path of ours that may look random."""
        if topic in self.seen:
            return
        parts = message.split(str(unmasked)) if unmasked else [message]
        self.seen[topic] = message = printable(str(unmasked).join(map(masked_text, parts)))
        self.unsaved.append(message)
        if log.hasHandlers():
            log.warning("loopprof: %s", message)
        elif log.isEnabledFor(logging.WARNING):
            print_harmlessly(f"loopprof: {message}", sys.stderr)

    def storage(self, folder: object, error: object) -> None:
        """Warns that the run folder cannot be written to."""
        self.warn(
            "storage",
            f"cannot write to {folder} ({error}). Training goes on. Timings are kept until it works again; "
            "traces may be lost.",
        )

    def failed(self, part: str, error: Exception, consequence: str = "Training goes on.") -> None:
        """Warns of an exception that was caught in `part`. One that a signal's handler raised passes."""
        if is_from_signal(error):
            raise error
        if is_from_gpu(error):
            self.gpu_error(str(error))
        else:
            self.warn(part, f"{part} failed ({type(error).__name__}: {error}). {consequence}")
        # Not `exc_info`, which would log the message and the lines of source unmasked.
        places = (f"{at.f_code.co_filename}:{line}" for at, line in traceback.walk_tb(error.__traceback__))
        log.debug("loopprof: %s failed at %s", masked_text(part), " > ".join(places))

    def gpu_error(self, message: str) -> None:
        """Warns of an error in the job's kernels, which CUDA reports at every later call, ours included."""
        self.warn(
            "GPU error",
            f"the GPU reports an error in the job's own work ({message.splitlines()[0]}). "
            "Run with CUDA_LAUNCH_BLOCKING=1 to see the line that causes it.",
        )

    @contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """Turns an exception in the block into a warning."""
        try:
            yield
        except Exception as error:
            self.failed(part, error)


def is_from_gpu(error: BaseException) -> bool:
    """Tells whether this is one of the errors that a kernel causes, and that end the use of its device."""
    return isinstance(error, RuntimeError) and bool(_KERNEL_ERROR.match(str(error)))


def is_from_signal(error: BaseException) -> bool:
    """Tells whether a signal's handler raised this. Such an exception is the job's, wherever it surfaces."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return True
    # A handler is called with the frame that it interrupts, which no other callee of ours is.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, callee in pairwise(frames):
        for value in list(callee.f_locals.values()):
            if value is caller or (type(value) is tuple and value and value[-1] is caller):
                return True
    return False


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Is `contextlib.suppress` for the training thread: what a signal's handler raises passes."""
    try:
        yield
    except kinds as error:
        if is_from_signal(error):
            raise


def print_harmlessly(text: str, stream: Any) -> None:
    """Prints to a stream that may be closed, full or hanging, and leaves the job as it would be without."""
    if type(stream) is not io.TextIOWrapper or not hasattr(stream, "name"):  # a notebook's, or a capture
        with ignoring(OSError, ValueError):
            if stream is not None:
                stream.write(f"{text}\n")  # not `print`, which Ray Train replaces with one that prints twice
                stream.flush()
        return

    def write() -> None:
        with _without_sigpipe(), ignoring(OSError, ValueError):
            stream.flush()
            # Past the buffer: text that is stuck in there would turn the exit status into 120.
            os.write(stream.fileno(), f"{text}\n".encode(stream.encoding, "backslashreplace"))

    writer = threading.Thread(target=write, name="loopprof-print", daemon=True)
    try:
        writer.start()
    except RuntimeError:  # Python 3.12 starts no thread at exit
        write()
    else:
        writer.join(_PRINT_WITHIN_S)


@contextmanager
def _without_sigpipe() -> Iterator[None]:
    """Keeps a closed pipe from killing a job that lets it. Under gevent, this thread is the job's own."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
    try:
        yield
    finally:
        if signal.SIGPIPE in signal.sigpending() - blocked:
            signal.sigwait({signal.SIGPIPE})
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
