"""Running code on the main thread from outside its flow, and keeping the job's signals from being lost."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from ..faults import is_from_signal

# Its default action is to do nothing, and training jobs have no use for it. Windows lacks it.
_SPARE_SIGNAL = getattr(signal, "SIGURG", None)
# Long enough for the finalizer that caught an exception to have returned.
_RAISE_AFTER_S = 0.005


class Interrupter:
    """Lets any thread have `handler(frame)` called on the main thread, between two of its bytecodes.

    It does nothing unless it was made on the main thread.
    """

    def __init__(self, handler: Callable[[FrameType | None], None]) -> None:
        self._signal = _SPARE_SIGNAL if threading.current_thread() is threading.main_thread() else None
        if self._signal is not None:
            self._previous = signal.signal(self._signal, lambda _, frame: handler(frame))

    def interrupt(self) -> None:
        """Asks for the call. No real signal is sent, so no system call is disturbed."""
        if (number := self._signal) is not None:
            _thread.interrupt_main(number)

    def close(self) -> None:
        """Puts the signal's earlier handler back."""
        number, self._signal = self._signal, None
        if number is not None and threading.current_thread() is threading.main_thread():
            signal.signal(number, self._previous or signal.SIG_DFL)


def raise_later(error: BaseException) -> None:
    """Raises a signal handler's exception again in a moment, in whatever the main thread then runs."""
    if _SPARE_SIGNAL is None or threading.current_thread() is not threading.main_thread():
        raise error

    def raise_it(frame: FrameType | None) -> None:
        timer.cancel()
        interrupter.close()
        raise error

    # A real signal, because the job may by then be asleep.
    timer = threading.Timer(_RAISE_AFTER_S, signal.pthread_kill, (threading.get_ident(), _SPARE_SIGNAL))
    timer.name = "loopprof-signal"
    interrupter = Interrupter(raise_it)
    timer.start()


class RaiseOnRelease:
    """Brings `raise_later` forward to the first call that Python makes after this object is freed.

    A finalizer drops one as its last act. An ordinary function would not do: Python looks for signals as soon
    as a call returns, which is still inside the finalizer.
    """

    __del__ = staticmethod(partial(_thread.interrupt_main, _SPARE_SIGNAL))  # type: ignore[arg-type]


@contextmanager
def keeping_signals() -> Iterator[None]:
    """Guards code that runs where Python discards exceptions, such as a finalizer.

    A signal's handler runs in whatever code comes next. What it raises in this block is raised again later.
    """
    try:
        yield
    except BaseException as error:
        if not is_from_signal(error):
            raise
        raise_later(error)
