"""Starts a short run, waits for its ranks to reach their last step, and ends all its processes."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from ..auto.short.files import OVERLAY, RENDEZVOUS, TEMPORARY
from ..auto.short.overlay import Overlay
from ..auto.short.plan import VARIABLE, Plan, RankState

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_S, _LOOK_FOR_CHILDREN_S = 0.02, 0.5
# After the first rank has ended, the others get this long. Those on other nodes cannot be seen, and get less.
_OTHER_RANKS_S, _UNSEEN_RANKS_S = 300.0, 3.0
# These free the job's shared memory once it has gone.
_CLEANERS = ("resource_tracker", "torch_shm_manager")


class ShortRun:
    """None of its processes or files outlasts the `with` block. `options` are those of `subprocess.Popen`."""

    def __init__(self, command: list[str], environment: dict[str, str], plan: Plan, **options: Any) -> None:
        self._command, self._environment, self._plan, self._options = command, environment, plan, options
        self._known: dict[psutil.Process, None] = {}  # parents first; an orphan would not be found again
        self._cleanup = ExitStack()

    def __enter__(self) -> "ShortRun":
        scratch = self._cleanup.enter_context(TemporaryDirectory("", "lp-", ignore_cleanup_errors=True))
        scratch = os.path.realpath(scratch)
        self._plan = plan = self._plan._replace(
            pid=os.getpid(), scratch=scratch, logs=self._plan.logs or scratch
        )
        for name in (OVERLAY, TEMPORARY):
            plan.path(name).mkdir()
        environment = self._environment | {VARIABLE: json.dumps(plan)}
        self.process = subprocess.Popen(self._command, env=environment, **self._options)
        self._known[psutil.Process(self.process.pid)] = None
        return self

    def __exit__(self, *exception: object) -> None:
        with _signals_held(), self._cleanup:
            self._kill()
            with suppress(FileNotFoundError):
                for path in self._plan.path(RENDEZVOUS).read_text().splitlines():
                    Path(path).unlink(missing_ok=True)

    def wait(self, limit_s: float = float("inf")) -> int | None:
        """Returns 0 once the ranks have ended, the status of a job that ends before, or None at the limit."""
        began = looked = time.monotonic()
        first_over = None
        while (status := self.process.poll()) is None:
            now, ranks = time.monotonic(), self.ranks()
            if now - looked > _LOOK_FOR_CHILDREN_S:
                looked = now
                self._look_for_children()
            if any(rank.is_over for rank in ranks):
                first_over = first_over or now
                if now - first_over >= _time_for(ranks):
                    return 0
            elif now - began > limit_s:
                return None
            time.sleep(_POLL_S)
        return status if status >= 0 else 128 - status

    def ranks(self) -> list[RankState]:
        return RankState.read_all(self._plan)

    def changed_files(self) -> list[str]:
        """Lists the files that the job believes it has written or removed."""
        return list(Overlay(str(self._plan.path(OVERLAY)), []).changed_files())

    def _look_for_children(self) -> None:
        found: set[psutil.Process] = set()
        for process in list(self._known):
            with suppress(psutil.Error):
                if not process.is_running():
                    del self._known[process]
                elif process not in found:
                    found.update(children := process.children(recursive=True))
                    self._known.update(dict.fromkeys(children))

    def _kill(self) -> None:
        """Stops all before it kills any, or one would raise an error at the death of another."""
        stopped: set[psutil.Process] = set()
        cleaners: set[psutil.Process] = set()
        self._look_for_children()
        while others := [one for one in self._known if one not in stopped and one not in cleaners]:
            for process in others:
                (cleaners if _is_cleaner(process) else stopped).add(process)
                with suppress(psutil.Error):
                    if process in stopped:
                        process.suspend()
            self._look_for_children()
        for processes in (stopped, cleaners):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()
            deadline = time.monotonic() + 2
            while any(map(_is_alive, stopped | cleaners)) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        if self._options.get("start_new_session"):  # for those whose parent died before we had seen them
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)


def _time_for(ranks: list[RankState]) -> float:
    """Gives how long to wait for the other ranks, once one has ended."""
    if any(not rank.is_over and psutil.pid_exists(rank.pid) for rank in ranks):
        return _OTHER_RANKS_S
    return _UNSEEN_RANKS_S if len(ranks) < ranks[0].world_size else 0.0


def _is_cleaner(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def handling(handler: Any, numbers: tuple[signal.Signals, ...] = STOP_SIGNALS) -> Iterator[None]:
    """Gives signals to a handler within a block, except those that are ignored, as under nohup."""
    with ExitStack() as undo:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def _signals_held() -> Iterator[None]:
    """Keeps a second Ctrl-C from leaving processes behind."""
    came = []
    with handling(lambda number, frame: came.append(number)):
        yield
    for number in came[:1]:
        signal.raise_signal(number)
