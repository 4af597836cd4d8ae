"""Samples in a DataLoader's workers, and their way back to the training process.

Whatever the start method, torch gives `_worker_loop` to each new process as its target. While a call is
recorded, that name stands for a wrapper, which can be pickled. torchdata has a loop of its own by that name.
"""

import atexit
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import pairwise, takewhile
from types import ModuleType
from typing import Any

import msgspec
import torch.multiprocessing
from msgspec import Struct
from torch.utils.data._utils import worker as torch_worker

from ...calls import RawFrame
from ...faults import ignoring
from ...imports import after_import
from ...store.schema import Frame, Stack
from ..processes import WORKER_NAME
from .frames import MOST_FRAMES, CodeId, StackReader
from .thread import Sample, SamplingThread, leave_signals_to_the_job, stack_of_thread

# The modules in which loaders look up `_worker_loop`.
_MODULES = [torch_worker.__name__, "torchdata.stateful_dataloader.stateful_dataloader"]
_BUFFER_BYTES = 2**20
_LONGEST_MESSAGE = 2**16
WHEREABOUTS_EVERY_S = 2.0


class WorkerSample(Struct, array_like=True):
    time: float  # by `time.monotonic()`, which all processes of a machine share
    seconds: float
    is_waiting: bool | None
    stack: Stack
    users_code: list[tuple[Frame, CodeId]]
    # Set in those that only say where the worker is now. Samples become too rare for that in a long run.
    pid: int = 0


class Workers:
    """The workers that this process starts. A persistent one outlives a call, and so does its socket."""

    def __init__(self) -> None:
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._undo = ExitStack()
        self._listener: object = None
        self._lock = threading.Lock()
        self._decoder = msgspec.msgpack.Decoder(WorkerSample)
        self._whereabouts: dict[int, WorkerSample] = {}

    def start(self, listener: object, began: float) -> None:
        """Has new workers sampled. Of several Profilers that record at once, the first gets the samples."""
        with self._lock:
            if self._listener is not None or not hasattr(socket, "AF_UNIX"):
                return
            if self._sockets is None:
                # Datagrams arrive whole, and a worker drops those that do not fit.
                self._sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
                # Linux limits them by the sender's buffer, and macOS by the receiver's.
                self._sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
                self._sockets[1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                for end in self._sockets:
                    end.setblocking(False)
                    atexit.register(end.close)
            self._listener = listener
            wrap = functools.partial(self._wrap, self._sockets[1], began)
            self._undo.callback(after_import(_MODULES, wrap))

    def _wrap(self, sender: socket.socket, began: float, module: ModuleType) -> None:
        names = vars(module)
        if "_worker_loop" not in names:  # another release of torchdata must still import
            return
        wrapper = names["_worker_loop"] = _SampledLoop(names["_worker_loop"], sender, began)

        @self._undo.callback
        def unwrap() -> None:
            if names["_worker_loop"] is wrapper:  # if someone has wrapped us since, theirs stays
                names["_worker_loop"] = wrapper.loop

    def stop(self, listener: object) -> None:
        if self._listener is listener:
            self._listener = None
            self._undo.close()

    def samples(self, listener: object) -> Iterator[WorkerSample]:
        """Gives the samples that have arrived, and never waits."""
        with ignoring(OSError):
            while self._sockets and self._listener is listener:
                sample = self._decoder.decode(self._sockets[0].recv(_LONGEST_MESSAGE))
                if sample.pid:
                    self._whereabouts[sample.pid] = sample
                else:
                    yield sample
        oldest = time.monotonic() - 3 * WHEREABOUTS_EVERY_S
        self._whereabouts = {pid: one for pid, one in self._whereabouts.items() if one.time > oldest}

    def stack_of(self, pid: int) -> Stack:
        """Gives a worker's stack of a moment ago. It is empty if the worker has sent none."""
        return sample.stack if (sample := self._whereabouts.get(pid)) else ()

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
        torch.multiprocessing._set_thread_name(WORKER_NAME)  # torch's own loop does so, and torchdata's not
        send = functools.partial(self._send, StackReader())
        thread = SamplingThread(self._began, afterwards=send, thinning=_thinning(args))
        has_ended = threading.Event()
        with ignoring(RuntimeError):  # no thread can be started
            thread.start()
            own = (threading.get_ident(), has_ended)
            threading.Thread(target=self._tell, args=own, name="loopprof-whereabouts", daemon=True).start()
        try:
            return (self.loop or torch_worker._worker_loop)(*args, **kwargs)
        finally:
            has_ended.set()
            thread.stop(limit_s=0)

    def _send(self, reader: StackReader, sample: Sample) -> None:
        stack = reader.stack(_own(sample.frames))
        if stack and not is_idle(stack):
            code = reader.users_code(stack)
            self._post(WorkerSample(time.monotonic(), sample.seconds, sample.is_waiting, stack, code))

    def _tell(self, thread: int, has_ended: threading.Event) -> None:
        """Keeps saying where the worker is, for the day that the loop waits for it in vain."""
        reader = StackReader()
        leave_signals_to_the_job()
        while not has_ended.wait(WHEREABOUTS_EVERY_S):
            stack = tuple(reversed(reader.frames(_own(stack_of_thread(thread)))))
            self._post(WorkerSample(time.monotonic(), 0.0, None, stack[-MOST_FRAMES:], [], os.getpid()))

    def _post(self, message: WorkerSample) -> None:
        with suppress(OSError):
            self._sender.send(msgspec.msgpack.encode(message), socket.MSG_DONTWAIT)


def _own(frames: list[RawFrame]) -> list[RawFrame]:
    """After a fork, the parent's frames lie beneath the worker's."""
    return list(takewhile(lambda frame: frame[0] is not _SampledLoop.__call__.__code__, frames))


def is_idle(stack: Stack) -> bool:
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
