"""Time added to a step, beside Ignite's and Lightning's own profilers and TraceML. No step is traced.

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
from statistics import median

import torch

from composer_loopprof import Profiler, cyclic_schedule

from .measure import interleaved, show
from .turns import in_turns, line_up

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


def measured(measure, names, rounds):
    return interleaved({name: functools.partial(measure, name) for name in names}, rounds)


def added(times, name):
    """Says what a variant adds to the bare one."""
    return f"{times.paired(lambda one: one[name] - one['bare']):.0f| us}"


def ignite(folder, steps=10_000):
    from ignite.engine import Engine, Events
    from ignite.handlers import BasicTimeProfiler, HandlersTimeProfiler

    def measure(name):
        engine = Engine(lambda engine, batch: None)
        for _ in range(5):
            engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: None)
        theirs = {"handlers": HandlersTimeProfiler, "basic": BasicTimeProfiler}
        profiler = ours(folder) if name == "ours" else None
        if profiler or name in theirs:
            (profiler or theirs[name]()).attach(engine)
        engine.run(batches := Stopwatch(steps, profiler))
        return batches.microseconds

    cost = measured(measure, ("bare", "ours", "handlers", "basic"), rounds=15)
    return [
        ("Ignite, five empty handlers: a step alone", f"{cost['bare']:.1f} us", "", None),
        ("added by HandlersTimeProfiler", added(cost, "handlers"), "", None),
        ("added by BasicTimeProfiler", added(cost, "basic"), "", None),
        ("added by ours", added(cost, "ours"), "", None),
    ]


def lightning_step(folder, name, steps=2_000):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.profilers import SimpleProfiler

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Empty(Callback):
        def on_train_batch_end(self, *_):
            pass

    set_up()
    trainer = Trainer(
        max_epochs=1,
        callbacks=[Empty() for _ in range(5)],
        profiler=SimpleProfiler() if name == "simple" else None,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if profiler := ours(folder) if name == "ours" else None:
        profiler.attach(trainer)
    line_up()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Module(), batches := Stopwatch(steps, profiler))
    return batches.microseconds


def lightning(folder, rounds=50):
    """What is added here is a tenth of the step, so the jobs take turns."""
    job, bare_steps = functools.partial(lightning_step, folder), []

    def added_by(name):
        profiled, bare = in_turns(functools.partial(job, name), functools.partial(job, "bare"))
        bare_steps.append(bare)
        return profiled / bare - 1

    shares = measured(added_by, ("simple", "ours"), rounds)
    step = median(bare_steps)
    simple, own = (
        shares.paired(lambda one: step * one["simple"]),
        shares.paired(lambda one: step * one["ours"]),
    )
    is_met = shares.paired(lambda one: one["ours"] - 1.5 * one["simple"]).at_most(0)
    return [
        ("Lightning, five empty callbacks: a step alone", f"{step:.0f} us", "", None),
        ("added by SimpleProfiler", f"{simple:.0f| us}", "", None),
        ("added by ours", f"{own:.0f| us}", "at most 1.5 x SimpleProfiler", is_met),
    ]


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

        cost = measured(measure, ("bare", "data", "attached", "traceml"), rounds=21)
    is_met = cost.paired(lambda one: one["attached"] - one["traceml"]).at_most(0)
    return [
        ("plain loop, one Linear: a step alone", f"{cost['bare']:.0f} us", "", None),
        ("added by TraceML", added(cost, "traceml"), "", None),
        ("added by ours, iterate() alone", added(cost, "data"), "", None),
        ("added by ours, with model and optimizer", added(cost, "attached"), "below TraceML", is_met),
    ]


def set_up():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def main():
    set_up()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        rows = [*ignite(folder), *lightning(folder), *plain(folder)]
    show(rows)


if __name__ == "__main__":
    main()
