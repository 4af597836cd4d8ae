"""The training process's end of the pipe to the helper process."""

import subprocess
import sys
from contextlib import suppress

import msgspec

from .cycles import Reply, Request

# With our own sys.path, so that it finds this very package however the job did.
# A scheduler or a terminal signals every process of a job, just when the last trace has to be saved.
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from composer_loopprof.finisher import serve
serve()
"""


class HelperDied(Exception):
    pass


class Helper:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request) -> Reply:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError, ValueError):
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
            if line := self._process.stdout.readline():
                return msgspec.json.decode(line, type=Reply)
        self.stop()
        raise HelperDied(f"exit status {self._process.returncode}")

    def close_pipes(self) -> None:
        """For forked children too: while one holds the pipe, the helper cannot tell that we died."""
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe:
                pipe.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.close_pipes()
