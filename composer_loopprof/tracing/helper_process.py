"""The training process's end of the pipe to the helper process. All its profilers share one helper."""

import atexit
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from ..traces.pending import REPLY_PREFIX, Reply, Request

# It looks in the standard library, then where the job does, and never in the working directory.
# A scheduler signals every process of a job, just when the last trace has to be saved.
_PROGRAM = """
import sys
sys.path[:] = [entry for entry in sys.path if entry] + sys.argv[1:]
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if hasattr(os, "nice"):
    os.nice(10)
from composer_loopprof.traces.helper import serve
serve()
"""
_PACKAGE_PARENT = str(Path(__file__).absolute().parents[2])

# A child that is forked while the helper starts would hold Popen's own pipe, and Popen would never return.
_no_fork = threading.RLock()


class HelperDied(Exception):
    pass


class Helper:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()

    def start(self) -> "subprocess.Popen[bytes]":
        """Starts the process, unless it is running."""
        with _no_fork:
            if self._process is None or self._process.poll() is not None:
                self._close_pipes()
                search = [_PACKAGE_PARENT, *(str(entry) for entry in sys.path if os.path.isabs(entry))]
                self._process = subprocess.Popen(
                    [sys.executable, "-S", "-c", _PROGRAM, *search],  # -S: no start-up code of the site's
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    cwd=os.sep,
                    env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
                    start_new_session=True,
                )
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
    os.register_at_fork(
        before=_no_fork.acquire,
        after_in_parent=_no_fork.release,
        after_in_child=_no_fork._at_fork_reinit,  # type: ignore[attr-defined]
    )
    os.register_at_fork(after_in_child=helper.after_fork)
