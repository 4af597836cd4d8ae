"""The training process's end of the pipe to the helper process. All its profilers share one helper."""

import atexit
import os
import subprocess
import threading
from contextlib import suppress

import msgspec

from ..subprocesses import no_fork, start_python
from ..traces.pending import REPLY_PREFIX, Reply, Request

# A scheduler signals every process of a job, just when the last trace has to be saved.
_PROGRAM = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if hasattr(os, "nice"):
    os.nice(10)
from composer_loopprof.traces.helper import serve
serve()
"""


class HelperDied(Exception):
    pass


class Helper:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()

    def start(self) -> "subprocess.Popen[bytes]":
        """Starts the process, unless it is running."""
        with no_fork:
            if self._process is None or self._process.poll() is not None:
                self._close_pipes()
                self._process = start_python(_PROGRAM, stdin=subprocess.PIPE)
            return self._process

    def ask(self, request: Request) -> Reply:
        """Sends a request and waits for its reply. Raises HelperDied if the process ends first."""
        with self._turn:
            process = self.start()
            assert process.stdin and process.stdout
            with suppress(OSError, ValueError):
                process.stdin.write(msgspec.json.encode(request) + b"\n")
                for line in process.stdout:
                    if reply := line.partition(REPLY_PREFIX)[2]:
                        return msgspec.json.decode(reply, type=Reply)
            process.kill()
            raise HelperDied(f"exit status {process.wait()}")

    def stop(self) -> None:
        """Ends an idle helper. A busy one finishes its trace, and leaves when it finds the pipe closed."""
        if self._process and not self._turn.locked():
            self._process.kill()
            self._process.wait()

    def after_fork(self) -> None:
        """Lets go of the parent's helper, which cannot tell that the parent died while we hold the pipe."""
        self._close_pipes()
        self._process, self._turn = None, threading.Lock()

    def _close_pipes(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout) if self._process else ():
            assert pipe
            pipe.close()


helper = Helper()
atexit.register(helper.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helper.after_fork)
