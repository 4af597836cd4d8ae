"""Runs programs as `python -c` does, in forks of a process that has done their slow imports.

Unlike the jobs of `forked`, they end as Python does: with a traceback, `atexit` and an exit status.
"""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from .processes import python

_SERVER = """
import gc, json, os, sys
gc.disable()
for name in sys.argv[1:]:
    __import__(name)
gc.freeze()  # or each exit would spend a second on the modules' objects
gc.enable()
for line in sys.stdin:
    if (child := os.fork()) == 0:
        folder, source, *sys.argv[1:] = json.loads(line)
        os.chdir(folder)
        for number, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        exec(source, {"__name__": "__main__"})
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@contextmanager
def having_imported(*modules):
    """Yields `run(source, *arguments)`, which gives a program's status and output."""
    with python("-c", _SERVER, *modules, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run(source, *arguments):
            print(json.dumps([os.getcwd(), source, *map(str, arguments)]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            output = (Path(name).read_text() for name in ("stdout", "stderr"))
            return subprocess.CompletedProcess(arguments, status, *output)

        yield run
