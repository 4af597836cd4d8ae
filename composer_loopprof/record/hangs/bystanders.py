"""What a loop may be waiting for within its rank: its loader's workers, and the other threads."""

import os
import re
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from ...calls import calls_from
from ...store.communication import Line
from ...store.live import Bystander
from ...store.schema import Frame
from ...text import storable
from ...whose_code import OUR_PACKAGE
from ..sampling.frames import StackReader
from ..sampling.workers import is_idle, workers

_STACK_FRAMES = 40
_MOST_THREADS = 16
_DEATH = re.compile(
    r"DataLoader worker \(pid (?P<pid>\d+)\) "
    r"(exited unexpectedly with exit code (?P<code>\d+)|is killed by signal: (?P<signal>[^.]+))"
)


def stack_lines(stack: Sequence[Frame]) -> list[str]:
    """Spells a stack, outermost call first, without the profiler's frames."""
    own = [frame for frame in stack if frame.package != OUR_PACKAGE][-_STACK_FRAMES:]
    return [storable(f"{one.file}:{one.line} in {one.function.rpartition('.')[2]}") for one in own]


def users_line(stack: Sequence[Frame]) -> Line | None:
    """Gives the deepest line of the user's own code."""
    own = (frame for frame in reversed(stack) if not frame.package)
    return next((Line(storable(one.file), one.line, one.function.rpartition(".")[2]) for one in own), None)


def awaited_workers(frames: Iterable[FrameType]) -> list[Bystander]:
    """Describes the workers of the DataLoader that one of these frames takes a batch from."""
    for frame in frames:
        is_loaders = frame.f_globals.get("__name__") == "torch.utils.data.dataloader"
        if is_loaders and frame.f_code.co_name == "_try_get_data":
            return [_worker(*numbered) for numbered in enumerate(frame.f_locals["self"]._workers)]
    return []


def dead_workers(error: BaseException | None, frames: Iterable[FrameType]) -> list[Bystander]:
    """Describes the workers whose death has raised an error. torch raises it wherever the loop then is."""
    if dead := [worker for worker in awaited_workers(frames) if worker.exit_code]:
        return dead
    if type(error) is not RuntimeError or not (told := _DEATH.match(str(error))):
        return []
    signals = {signal.strsignal(number): -int(number) for number in signal.valid_signals()}
    code = int(told["code"]) if told["code"] else signals.get(told["signal"])
    return [Bystander(f"worker with pid {told['pid']}", exit_code=code)] if code else []


def _worker(number: int, process: Any) -> Bystander:
    name = f"worker {number}"
    if (code := _exit_code(process)) is not None:
        return Bystander(name, exit_code=code)
    stack = workers.stack_of(process.pid)
    if is_idle(stack):
        return Bystander(name, is_idle=True)
    return Bystander(name, stack_lines(stack), users_line(stack))


def _exit_code(process: Any) -> int | None:
    """Does not reap the process, as `exitcode` would: torch must still find that it has died."""
    if process._popen.returncode is None and hasattr(os, "waitid"):
        with suppress(ChildProcessError):  # it is a fork server's child
            if ended := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    code: int | None = process._popen.returncode
    return code


def other_threads(frames: dict[int, FrameType], reader: StackReader, with_libraries: bool) -> list[Bystander]:
    """Describes these threads, with those that run the user's code first. Ours are left out."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}

    def described() -> Iterator[Bystander]:
        for thread, frame in frames.items():
            if not (name := names.get(thread, str(thread))).startswith("loopprof-"):
                stack = reader.frames(calls_from(frame))
                yield Bystander(storable(f"thread {name}"), stack_lines(stack), users_line(stack))

    found = [one for one in described() if one.where or with_libraries]
    return sorted(found, key=lambda one: one.where is None)[:_MOST_THREADS]
