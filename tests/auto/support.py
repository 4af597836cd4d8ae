"""Runs scripts with and without `loopprof run`'s watcher, in forks of one process that has imported torch."""

import json
import multiprocessing
import os
import runpy
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from composer_loopprof import load
from composer_loopprof.auto import script
from composer_loopprof.record import clock

from ..support import processes

SCRIPTS = Path(__file__).with_name("scripts")
_WARM = ["torch._dynamo", "torch.distributed.fsdp", "accelerate", "lightning.fabric"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Server:
    """`tests.support.forked` has one too, but that imports Composer, which changes torch."""

    def __init__(self, process):
        self._process = process

    def run(self, path, *arguments, settings=None):
        """With settings, as under `loopprof run --set ...`."""
        job = [os.getcwd(), str(path), arguments, settings]
        print(json.dumps(job), file=self._process.stdin, flush=True)
        status = int(self._process.stdout.readline())
        return Outcome(status, Path("out").read_text(), Path("err").read_text())


def start_server():
    pipes = {"stdin": -1, "stdout": -1, "text": True}
    return processes.python("-c", f"import {__name__}; {__name__}.serve()", **pipes)


def serve():
    for name in (*_WARM, "composer_loopprof.auto.loops", "composer_loopprof.config.block"):
        __import__(name)
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=_run, args=json.loads(line))
        process.start()
        process.join()
        print(process.exitcode, flush=True)


def _run(folder, path, arguments, settings):
    os.chdir(folder)
    Path("rendezvous").unlink(missing_ok=True)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.argv, sys.path[:0] = [path, *arguments], [str(SCRIPTS)]
    planted = [0]
    time.spend = lambda seconds: planted.__setitem__(0, planted[0] + round(seconds * 1e9))
    clock.now = lambda: time.perf_counter_ns() + planted[0]
    watcher = None
    if settings is not None:
        Path("nothing").touch()
        overrides = [f"profiler.{setting}" for setting in ("folder=run", *settings)]
        launch = [os.getpid(), False, f"{folder}/nothing", None, overrides, folder, "run", str(os.getpid())]
        os.environ[script.VARIABLE] = json.dumps(launch)
        watcher = script.watch()
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception as error:
        sys.last_value = error
        traceback.print_exc()
        sys.exit(1)
    finally:
        if watcher:
            watcher.at_exit()  # a fork runs nothing of atexit's


def streams(folder="run", **which):
    return load(folder, **which).to_dict()["streams"]


def planted(stream):
    """The seconds that were planted in each phase."""
    totals = {name: round(row["total_s"], -2) for name, row in stream["phases"].items()}
    return {name: seconds for name, seconds in totals.items() if seconds}
