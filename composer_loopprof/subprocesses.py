"""Starting a Python process of our own, which runs none of the job's code."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

# A process group of its own keeps Ctrl-C away. A session would too, but Linux shares the cores evenly between
# sessions, and the process could not give way to the job.
_LEAVE_GROUP = "import os\nif hasattr(os, 'setpgid'):\n    os.setpgid(0, 0)\n"
# It looks in the standard library, then where the job does, and never in the working directory.
_FIND_MODULES = "import sys\nsys.path[:] = [entry for entry in sys.path if entry] + sys.argv[1:]\n"
_PACKAGE_PARENT = str(Path(__file__).absolute().parents[1])

# A child that is forked while a process starts would hold Popen's own pipe, and Popen would never return.
no_fork = threading.RLock()


def start_python(program: str, stdin: int | IO[bytes]) -> "subprocess.Popen[bytes]":
    """Runs a program that answers through a pipe on its standard output."""
    search = [_PACKAGE_PARENT, *(str(entry) for entry in sys.path if os.path.isabs(entry))]
    source = _LEAVE_GROUP + _FIND_MODULES + program
    with no_fork:
        return subprocess.Popen(
            [sys.executable, "-S", "-c", source, *search],  # -S: no site's start-up code
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd=os.sep,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire,
        after_in_parent=no_fork.release,
        after_in_child=no_fork._at_fork_reinit,  # type: ignore[attr-defined]
    )
