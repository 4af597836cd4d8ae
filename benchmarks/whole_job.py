"""All of a 30 s Composer job's `fit()`: ours beside py-spy, TraceML and Composer's profiler.

`make bench` installs TraceML. py-spy's own process and TraceML's aggregator are not timed.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from statistics import median

import composer.profiler
from composer import Callback

from composer_loopprof import Profiler, auto_schedule

from .jobs import fit, no_profiler, step_seconds, transformer_job
from .measure import Estimate, show
from .plain_loop import start_traceml, traceml_aggregator
from .turns import ratio

SECONDS = 30
_PR_SET_PTRACER = 0x59616D61


def with_profiler(make_profiler, steps):
    return fit(transformer_job(steps), make_profiler)


def ours(folder):
    return Profiler(auto_schedule(), folder=folder)


def composers(folder):
    """It traces the same step as our first cycle."""
    schedule = composer.profiler.cyclic_schedule(skip_first=8, warmup=1, active=1)
    handler = composer.profiler.JSONTraceHandler(f"{folder}/json")
    return composer.profiler.Profiler(schedule, [handler], torch_prof_folder=f"{folder}/torch")


def with_py_spy(steps):
    command = [shutil.which("py-spy", path=os.path.dirname(sys.executable)), "record", "--nonblocking"]
    command += ["--rate", "50"]  # by a clock that runs in both jobs' turns, so its usual 100 in this one's
    command += ["--pid", str(os.getpid()), "--output", os.devnull]
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getpid()), 0, 0, 0)  # lets our children look
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
        seconds = with_profiler(no_profiler, steps)
        assert spy.poll() is None, "py-spy could not read this process"
        spy.send_signal(signal.SIGINT)
    return seconds


class TraceMLStep(Callback):
    def batch_start(self, state, logger):
        self.step = import_module("traceml_ai").trace_step(state.model)
        self.step.__enter__()

    def batch_end(self, state, logger):
        self.step.__exit__(None, None, None)


def with_traceml(folder, port, steps):
    start_traceml(folder, port)
    return fit(transformer_job(steps), no_profiler, TraceMLStep())


def main(rounds=24, rounds_of_peers=3):
    steps = round(SECONDS / median(step_seconds(transformer_job(40), no_profiler)))

    def added(job, rounds):
        bare = partial(with_profiler, no_profiler, steps)
        return Estimate.of([ratio(partial(job, steps), bare) - 1 for _ in range(rounds)])

    own = added(partial(with_profiler, ours), rounds)
    rows = [
        (
            f"added to {steps} steps by ours, with `auto_schedule()`",
            f"{own:+.1%}",
            "+1.5%",
            own.at_most(0.015),
        )
    ]
    with tempfile.TemporaryDirectory() as folder, traceml_aggregator(folder) as port:
        others = {
            "nothing: the job against itself": partial(with_profiler, no_profiler),
            "Composer's profiler, with one cycle": partial(with_profiler, composers),
            "py-spy": with_py_spy,
            "TraceML": partial(with_traceml, folder, port),
        }
        for name, job in others.items() if rounds_of_peers else ():
            rows.append((f"added by {name}", f"{added(job, rounds_of_peers):+.1%}", "", None))
    show(rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
