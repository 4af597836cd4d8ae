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

from .hosts import traceml_process
from .jobs import fit, step_seconds, transformer_job
from .measure import interleaved, show

SECONDS = 30
_PR_SET_PTRACER = 0x59616D61


def with_profiler(make_profiler, steps):
    return fit(transformer_job(steps), make_profiler)


def ours(folder):
    return Profiler(auto_schedule(), folder=folder)


def composers(folder):
    """It traces the same two steps as our first cycle."""
    schedule = composer.profiler.cyclic_schedule(skip_first=8, warmup=1, active=2)
    handler = composer.profiler.JSONTraceHandler(f"{folder}/json")
    return composer.profiler.Profiler(schedule, [handler], torch_prof_folder=f"{folder}/torch")


def with_py_spy(steps):
    command = [shutil.which("py-spy", path=os.path.dirname(sys.executable)), "record", "--nonblocking"]
    command += ["--pid", str(os.getpid()), "--output", os.devnull]
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getpid()), 0, 0, 0)  # lets our children look
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
        seconds = with_profiler(lambda _: None, steps)
        assert spy.poll() is None, "py-spy could not read this process"
        spy.send_signal(signal.SIGINT)
    return seconds


class TraceMLStep(Callback):
    def batch_start(self, state, logger):
        self.step = import_module("traceml_ai").trace_step(state.model)
        self.step.__enter__()

    def batch_end(self, state, logger):
        self.step.__exit__(None, None, None)


def with_traceml(steps):
    return fit(transformer_job(steps), lambda _: None, TraceMLStep())


def main(rounds=7):
    steps = round(SECONDS / median(step_seconds(transformer_job(40), lambda _: None)))
    with tempfile.TemporaryDirectory() as folder, traceml_process(folder) as worker:
        worker.submit(with_traceml, 10).result()
        variants = {
            "none": partial(with_profiler, lambda _: None, steps),
            "ours, with `auto_schedule()`": partial(with_profiler, ours, steps),
            "Composer's profiler, with one cycle": partial(with_profiler, composers, steps),
            "py-spy": partial(with_py_spy, steps),
            "TraceML": lambda: worker.submit(with_traceml, steps).result(),
        }
        times = interleaved(variants, rounds)
    rows = [(f"{steps} steps, no profiler", f"{times.pop('none'):.1f} s", "", None)]
    for name in times:
        added = times.paired(lambda one, name=name: one[name] / one["none"] - 1)
        verdict = ("+1.5%", added.at_most(0.015)) if name.startswith("ours") else ("", None)
        rows.append((f"added by {name}", f"{added:+.1%}", *verdict))
    show(rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
