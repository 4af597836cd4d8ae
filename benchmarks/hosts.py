"""Time added to a step, beside Ignite's and Lightning's own profilers and TraceML. No step is traced.

TraceML must be importable: docs/hosts.md has the command. It talks to its aggregator on loopback only.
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
from importlib.util import find_spec

import torch

from composer_loopprof import Profiler, cyclic_schedule

from .measure import interleaved, show

LOOPBACK = "127.0.0.1"


def ours(folder):
    """The schedule is asked at every step, as in a real run, and never becomes active."""
    return Profiler(cyclic_schedule(skip_first=10**9), folder=folder)


def microseconds_per_step(run, steps):
    """CPU time of all threads, so that the work of writing the record counts too."""
    with contextlib.redirect_stdout(io.StringIO()):
        began = time.process_time()
        run()
        return (time.process_time() - began) / steps * 1e6


def added(variants, rounds):
    times = interleaved(variants, rounds)
    return {name: time - times["bare"] for name, time in times.items()} | {"bare": times["bare"]}


def ignite(folder, steps=30_000):
    from ignite.engine import Engine, Events
    from ignite.handlers import BasicTimeProfiler, HandlersTimeProfiler

    def measure(attach):
        engine = Engine(lambda engine, batch: None)
        for _ in range(5):
            engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: None)
        attach(engine)
        return microseconds_per_step(lambda: engine.run(range(steps)), steps)

    attachers = {
        "bare": lambda engine: None,
        "ours": lambda engine: ours(folder).attach(engine),
        "handlers": lambda engine: HandlersTimeProfiler().attach(engine),
        "basic": lambda engine: BasicTimeProfiler().attach(engine),
    }
    cost = added({name: functools.partial(measure, attach) for name, attach in attachers.items()}, 7)
    return [
        ("Ignite, five empty handlers: a step alone", f"{cost['bare']:.1f} us", "", None),
        ("added by HandlersTimeProfiler", f"{cost['handlers']:.1f} us", "", None),
        ("added by BasicTimeProfiler", f"{cost['basic']:.1f} us", "", None),
        ("added by ours", f"{cost['ours']:.1f} us", "below BasicTimeProfiler", cost["ours"] < cost["basic"]),
    ]


def lightning(folder, steps=1_000):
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

    class Unreported(SimpleProfiler):
        def describe(self):
            pass

    def measure(name):
        trainer = Trainer(
            max_epochs=1,
            callbacks=[Empty() for _ in range(5)],
            profiler=Unreported() if name == "simple" else None,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        if name == "ours":
            ours(folder).attach(trainer)
        return microseconds_per_step(lambda: trainer.fit(Module(), range(steps)), steps)

    cost = added({name: functools.partial(measure, name) for name in ("bare", "simple", "ours")}, 15)
    is_met = cost["ours"] <= 1.5 * cost["simple"]
    return [
        ("Lightning, five empty callbacks: a step alone", f"{cost['bare']:.0f} us", "", None),
        ("added by SimpleProfiler", f"{cost['simple']:.0f} us", "", None),
        ("added by ours", f"{cost['ours']:.0f} us", "at most 1.5 x SimpleProfiler", is_met),
    ]


def plain_loop(variant, folder=None, steps=2_000):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loader = torch.utils.data.DataLoader(torch.ones(steps, 4))

    def train(batches, around_step=contextlib.nullcontext):
        for batch in batches:
            with around_step(model):
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()

    def profiled():
        with (profiler := ours(folder)):
            if variant == "attached":
                profiler.attach(model, optimizer=optimizer)
            train(profiler.iterate(loader))

    if variant == "traceml":
        from traceml_ai import trace_step

        return microseconds_per_step(lambda: train(loader, trace_step), steps)
    return microseconds_per_step((lambda: train(loader)) if variant == "bare" else profiled, steps)


def start_traceml(folder, port):
    import traceml_ai

    where = {"aggregator_host": LOOPBACK, "aggregator_port": port, "connect_timeout_sec": 120}
    traceml_ai.init(logs_dir=folder, on_missing_aggregator="raise", **where)


@contextlib.contextmanager
def traceml_process(folder):
    """TraceML patches torch for the whole process, so it gets its own. Its aggregator's time is not counted."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve"]
    serve += [f"--aggregator-host={LOOPBACK}", f"--aggregator-bind-host={LOOPBACK}"]
    serve += [f"--aggregator-port={port}", f"--logs-dir={folder}", "--mode=summary"]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL) as aggregator:
        try:
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context, start_traceml, (folder, port)) as worker:
                yield worker
        finally:
            aggregator.kill()


def plain(folder):
    if find_spec("traceml_ai") is None:
        return [("added by TraceML", "not measured: traceml-ai is not installed", "above ours", False)]
    with traceml_process(folder) as worker:
        variants = {
            name: functools.partial(plain_loop, name, folder) for name in ("bare", "data", "attached")
        }
        cost = added({**variants, "traceml": lambda: worker.submit(plain_loop, "traceml").result()}, 9)
    is_met = cost["attached"] < cost["traceml"]
    return [
        ("plain loop, one Linear: a step alone", f"{cost['bare']:.0f} us", "", None),
        ("added by TraceML", f"{cost['traceml']:.0f} us", "", None),
        ("added by ours, iterate() alone", f"{cost['data']:.0f} us", "", None),
        ("added by ours, with model and optimizer", f"{cost['attached']:.0f} us", "below TraceML", is_met),
    ]


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        rows = [*ignite(folder), *lightning(folder), *plain(folder)]
    show(rows)


if __name__ == "__main__":
    main()
