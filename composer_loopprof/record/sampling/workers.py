"""Samples in a DataLoader's workers, and their way back to the training process.

Whatever the start method, torch gives `_worker_loop` to each new process as its target. While a call is
recorded, that name stands for a wrapper, which can be pickled.
"""

import atexit
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any

import msgspec
from msgspec import Struct
from torch.utils.data._utils import worker as torch_worker

from ...faults import ignoring
from ...store.schema import Stack
from .frames import StackReader
from .thread import Sample, SamplingThread

_BUFFER_BYTES = 2**20
_LONGEST_MESSAGE = 2**16


class WorkerSample(Struct, array_like=True):
    time: float  # by `time.monotonic()`, which all processes of a machine share
    seconds: float
    is_waiting: bool | None
    stack: Stack


class Workers:
    """The workers that this process starts. A persistent one outlives a call, and so does its socket."""

    def __init__(self) -> None:
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._wrapper: Any = None
        self._listener: object = None
        self._lock = threading.Lock()
        self._decoder = msgspec.msgpack.Decoder(WorkerSample)

    def start(self, listener: object, began: float) -> None:
        """Has new workers sampled. Of several Profilers that record at once, the first gets the samples."""
        with self._lock:
            if self._listener is not None or not hasattr(socket, "AF_UNIX"):
                return
            if self._sockets is None:
                # Datagrams arrive whole, and a worker drops those that do not fit.
                self._sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
                self._sockets[1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                for end in self._sockets:
                    end.setblocking(False)
                    atexit.register(end.close)
            self._listener = listener
            self._wrapper = _SampledLoop(torch_worker._worker_loop, self._sockets[1], began)
            torch_worker._worker_loop = self._wrapper

    def stop(self, listener: object) -> None:
        if self._listener is listener:
            self._listener = None
            if torch_worker._worker_loop is self._wrapper:  # if someone has wrapped us since, theirs stays
                torch_worker._worker_loop = self._wrapper.loop

    def samples(self, listener: object) -> Iterator[WorkerSample]:
        """Gives the samples that have arrived, and never waits."""
        with ignoring(OSError):
            while self._sockets and self._listener is listener:
                yield self._decoder.decode(self._sockets[0].recv(_LONGEST_MESSAGE))

    def after_fork(self) -> None:
        """Lets go of the parent's workers. If this child is one of them, its target has the socket."""
        self.stop(self._listener)
        if self._sockets:
            self._sockets[0].close()
        self._sockets, self._lock = None, threading.Lock()


class _SampledLoop:
    """Runs a worker's loop with a sampling thread beside it."""

    def __init__(self, loop: Callable[..., Any] | None, sender: socket.socket, began: float) -> None:
        self.loop, self._sender, self._began = loop, sender, began

    def __reduce__(self) -> Any:
        # Torch's own loop cannot be pickled while its name stands for us. A new process has it anyway.
        is_torchs = getattr(self.loop, "__module__", None) == torch_worker.__name__
        return _SampledLoop, (None if is_torchs else self.loop, self._sender, self._began)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        send = functools.partial(self._send, StackReader())
        thread = SamplingThread(self._began, afterwards=send, thinning=_thinning(args))
        with ignoring(RuntimeError):  # no thread can be started
            thread.start()
        try:
            return (self.loop or torch_worker._worker_loop)(*args, **kwargs)
        finally:
            thread.stop(limit_s=0)

    def _send(self, reader: StackReader, sample: Sample) -> None:
        # After a fork, the parent's frames lie beneath ours.
        own_code = _SampledLoop.__call__.__code__
        stack = reader.stack(list(takewhile(lambda frame: frame[0] is not own_code, sample.frames)))
        if stack and not _is_idle(stack):
            message = WorkerSample(time.monotonic(), sample.seconds, sample.is_waiting, stack)
            with suppress(OSError):
                self._sender.send(msgspec.msgpack.encode(message), socket.MSG_DONTWAIT)


def _is_idle(stack: Stack) -> bool:
    """Whether the worker waits to be asked for a batch."""
    pairs = pairwise(stack)
    return any(one.function == "_worker_loop" and other.package == "multiprocessing" for one, other in pairs)


def _thinning(arguments: tuple[Any, ...]) -> float:
    """Workers all do the same, so together they take about as many samples as two would."""
    position = 11  # of `num_workers` among the arguments of `_worker_loop`
    count = arguments[position] if len(arguments) > position else None
    return max(1.0, count / 2) if isinstance(count, int) else 1.0


workers = Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.after_fork)
