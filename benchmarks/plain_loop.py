"""Time added to a step of a plain loop, beside TraceML. No step is traced.

`make bench` installs TraceML. It talks to its aggregator on loopback only.
"""

import contextlib
import functools
import io
import logging
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import torch

from composer_loopprof import Profiler, cyclic_schedule

from .measure import interleaved, show

LOOPBACK = "127.0.0.1"


def ours(folder):
    """The schedule is asked at every step, as in a real run, and never becomes active."""
    return Profiler(cyclic_schedule(skip_first=10**9), folder=folder)


class Stopwatch:
    """CPU time of all threads, from the first step to the last. No one's start-up or report is in it."""

    def __init__(self, steps, profiler=None):
        self._steps, self._profiler = steps, profiler

    def __len__(self):
        return self._steps + 1

    def __iter__(self):
        began = time.process_time()
        yield from range(self._steps)
        if self._profiler:
            self._profiler._recorder.flush()  # writing the record is part of our cost per step
        self.microseconds = (time.process_time() - began) / self._steps * 1e6
        yield self._steps


def added(times, name):
    """Says what a variant adds to the bare one."""
    return f"{times.paired(lambda one: one[name] - one['bare']):.0f| us}"


def plain_loop(name, folder, steps=1_000):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    profiler = ours(folder) if name in ("data", "attached") else None
    stopwatch = Stopwatch(steps, profiler)
    loader = torch.utils.data.DataLoader(torch.ones(len(stopwatch), 4), sampler=stopwatch)
    around_step = import_module("traceml_ai").trace_step if name == "traceml" else contextlib.nullcontext
    if name == "attached":
        profiler.attach(model, optimizer=optimizer)
    with profiler or contextlib.nullcontext():
        for batch in profiler.iterate(loader) if profiler else loader:
            with around_step(model):
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
    return stopwatch.microseconds


def start_traceml(folder, port):
    import traceml_ai

    where = {"aggregator_host": LOOPBACK, "aggregator_port": port, "connect_timeout_sec": 120}
    traceml_ai.init(logs_dir=folder, on_missing_aggregator="raise", **where)


@contextlib.contextmanager
def traceml_aggregator(folder):
    """Runs the process that TraceML reports to, which is not timed. Yields its port."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve"]
    serve += [f"--aggregator-host={LOOPBACK}", f"--aggregator-bind-host={LOOPBACK}"]
    serve += [f"--aggregator-port={port}", f"--logs-dir={folder}", "--mode=summary"]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as aggregator:
        try:
            yield port
        finally:
            aggregator.kill()


@contextlib.contextmanager
def traceml_process(folder):
    """TraceML patches torch for the whole process, so it gets its own."""
    context = multiprocessing.get_context("spawn")
    with (
        traceml_aggregator(folder) as port,
        ProcessPoolExecutor(1, context, start_traceml, (folder, port)) as worker,
    ):
        yield worker


def plain(folder):
    if find_spec("traceml_ai") is None:
        return [("added by TraceML", "not measured: traceml-ai is not installed", "above ours", False)]
    with traceml_process(folder) as worker:

        def measure(name):
            if name == "traceml":
                return worker.submit(plain_loop, name, folder).result()
            return plain_loop(name, folder)

        names = ("bare", "data", "attached", "traceml")
        cost = interleaved({name: functools.partial(measure, name) for name in names}, rounds=21)
    is_met = cost.paired(lambda one: one["attached"] - one["traceml"]).at_most(0)
    return [
        ("plain loop, one Linear: a step alone", f"{cost['bare']:.0f} us", "", None),
        ("added by TraceML", added(cost, "traceml"), "", None),
        ("added by ours, iterate() alone", added(cost, "data"), "", None),
        ("added by ours, with model and optimizer", added(cost, "attached"), "below TraceML", is_met),
    ]


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        rows = plain(folder)
    show(rows)


if __name__ == "__main__":
    main()
