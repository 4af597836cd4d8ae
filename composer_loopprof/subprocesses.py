"""Python processes of our own, which run none of the job's code: starting one, and asking it for work."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

# A process group of its own keeps Ctrl-C away. A session would too, but Linux shares the cores evenly between
# sessions, and the process could not give way to the job.
_LEAVE_GROUP = "import os\nif hasattr(os, 'setpgid'):\n    os.setpgid(0, 0)\n"
# It looks in the standard library, then where the job does, and never in the working directory.
_FIND_MODULES = "import sys\nsys.path[:] = [entry for entry in sys.path if entry] + sys.argv[1:]\n"
_PACKAGE_PARENT = str(Path(__file__).absolute().parents[1])
# A scheduler signals every process of a job, just when its last files have to be saved.
_IGNORE_SIGNALS = """
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
"""
# Tells a helper's replies from whatever else its Python may print.
_REPLY_PREFIX = b"loopprof reply "

Reply = TypeVar("Reply")

# A child that is forked while a process starts would hold Popen's own pipe, and Popen would never return.
no_fork = threading.RLock()


def _start_python(program: str) -> "subprocess.Popen[bytes]":
    """Runs a program that answers through a pipe on its standard output."""
    entries = [*sys.path[1:], *sys.path[:1]]  # the script's folder last
    search = [_PACKAGE_PARENT, *(str(entry) for entry in entries if os.path.isabs(entry))]
    source = _LEAVE_GROUP + _FIND_MODULES + program
    with no_fork:
        return subprocess.Popen(
            [sys.executable, "-S", "-c", source, *search],  # -S: no site's start-up code
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd=os.sep,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        )


class HelperDied(Exception):
    pass


class Helper(Generic[Reply]):
    """A process that is started when it is needed, and shared by all the profilers of a training process.

    Its program reads one request a line from standard input, as JSON, and answers each with `send_reply`.
    """

    def __init__(self, program: str, reply_type: type[Reply]) -> None:
        self._program, self._reply_type = _IGNORE_SIGNALS + program, reply_type
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def start(self) -> "subprocess.Popen[bytes]":
        """Starts the process, unless it is running."""
        with no_fork:
            if self._process is None or self._process.poll() is not None:
                self._close_pipes()
                self._process = _start_python(self._program)
            return self._process

    def ask(self, request: msgspec.Struct) -> Reply:
        """Sends a request and waits for its reply. Raises HelperDied if the process ends first."""
        with self._turn:
            process = self.start()
            assert process.stdin and process.stdout
            with suppress(OSError, ValueError):
                unsent = msgspec.json.encode(request) + b"\n"
                while unsent:  # a signal cuts a long write short
                    unsent = unsent[process.stdin.write(unsent) :]
                for line in process.stdout:
                    if reply := line.partition(_REPLY_PREFIX)[2]:
                        return msgspec.json.decode(reply, type=self._reply_type)
            process.kill()
            raise HelperDied(f"exit status {process.wait()}")

    def stop(self) -> None:
        """Ends an idle helper. A busy one finishes its work, and leaves when it finds the pipe closed."""
        if not self._turn.locked():
            self.kill()

    def kill(self) -> None:
        """Ends the process, whatever it is doing."""
        if self._process:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # a mount that hangs can keep even a killed process
                self._process.wait(1)

    def _after_fork(self) -> None:
        """Lets go of the parent's helper, which cannot tell that the parent died while we hold the pipe."""
        self._close_pipes()
        self._process, self._turn = None, threading.Lock()

    def _close_pipes(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout) if self._process else ():
            assert pipe
            pipe.close()


def send_reply(reply: msgspec.Struct) -> None:
    """Answers the latest request, from inside a helper."""
    os.write(sys.stdout.fileno(), _REPLY_PREFIX + msgspec.json.encode(reply) + b"\n")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire,
        after_in_parent=no_fork.release,
        after_in_child=no_fork._at_fork_reinit,  # type: ignore[attr-defined]
    )
