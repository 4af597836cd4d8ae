"""Running code on the main thread from outside its flow, and keeping the job's signals from being lost."""

import _thread
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_stack
from types import FrameType

from ..faults import is_from_signal

# Its default action is to do nothing, and training jobs have no use for it. Windows lacks it.
_SPARE_SIGNAL = getattr(signal, "SIGURG", None)
_TRY_EVERY_S, _MOST_TRIES = 0.005, 2_000
_CALLS_FINALIZERS = {weakref.finalize.__call__.__code__}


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


def raise_later(error: BaseException, finalizer: FrameType) -> None:
    """Raises a signal handler's exception again, in whatever the main thread runs after this frame."""
    if _SPARE_SIGNAL is None or threading.current_thread() is not threading.main_thread():
        raise error
    main, raised = threading.get_ident(), threading.Event()

    def raise_it(frame: FrameType | None) -> None:
        if not any(one is finalizer or one.f_code in _CALLS_FINALIZERS for one, _ in walk_stack(frame)):
            raised.set()
            interrupter.close()
            raise error

    def keep_asking() -> None:
        for _ in range(_MOST_TRIES):
            if raised.wait(_TRY_EVERY_S):
                return
            signal.pthread_kill(main, _SPARE_SIGNAL)  # a real signal, because the job may be asleep

    interrupter = Interrupter(raise_it)
    threading.Thread(target=keep_asking, name="loopprof-signal", daemon=True).start()


class RaiseOnRelease:
    """Brings `raise_later` forward to the first call that Python makes after this object is freed.

    A finalizer drops one as its last act. An ordinary function would not do: Python looks for signals as soon
    as a call returns, which is still inside the finalizer.
    """

    __del__ = staticmethod(partial(_thread.interrupt_main, _SPARE_SIGNAL))  # type: ignore[arg-type]


def when_released(callback: Callable[[], object]) -> object:
    """Returns an object that calls back when its last reference goes.

    It is a generator, because `__del__` could meet a signal before its first line, and lose the exception.
    """

    def wait() -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            try:
                callback()
            except BaseException as error:
                raise_later(error, sys._getframe())
                RaiseOnRelease()

    next(waiting := wait())
    return waiting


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
        raise_later(error, sys._getframe(2))  # past contextlib, to the frame with the block
