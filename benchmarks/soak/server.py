"""Imports the trainers once, and forks each job. A job ends as a script does, with Python's whole exit."""

import gc
import importlib
import os
import sys
from multiprocessing.connection import Connection

import torch

from . import process
from .plan import is_installed

# With what a job would import as it goes. torch.profiler must not run here: its thread breaks a fork's exit.
_IMPORTS = {
    "plain": ["torch._dynamo", "torch._inductor.config"],
    "composer": ["composer"],
    "transformers": ["transformers.trainer"],
}


def warm_up():
    torch.set_num_threads(1)
    for job, modules in _IMPORTS.items():
        for module in modules if is_installed(job) else ():
            importlib.import_module(module)
    gc.freeze()  # or every job would copy the server's memory in its first collection


def serve(connection):
    """Answers each plan with its ranks' process ids, and then their exit statuses.

    It returns only in a forked process, with the arguments of `process.run`.
    """
    while True:
        try:
            plan, place = connection.recv()
        except EOFError:
            os._exit(0)
        pids = []
        for rank in range(plan.ranks):
            if (pid := os.fork()) == 0:
                connection.close()
                os.setsid()  # so that its own children can be ended with it
                return plan, place, rank
            pids.append(pid)
        connection.send(pids)
        connection.send([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids])


if __name__ == "__main__":
    warm_up()
    process.run(*serve(Connection(int(sys.argv[1]))))
