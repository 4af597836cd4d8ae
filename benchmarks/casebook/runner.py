"""Runs each job in a fork of this process, so that none pays for imports or inherits another's settings."""

import gc
import multiprocessing
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from composer_loopprof import Profiler
from composer_loopprof.summary import analyse

_FORK = multiprocessing.get_context("fork")
_FRAME = re.compile(r"\(([^()]+):(\d+)\)")
_HERE = str(Path(__file__).parent)


@dataclass(frozen=True)
class Outcome:
    findings: list
    step_s: dict  # by stream: the mean step, with the time between steps spread over them
    wall_s: float


def warm_up():
    """Does here what each job would else do at its start."""
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])
    with torch.profiler.profile():
        pass
    gc.collect()


def profiled(job, *arguments):
    """Runs a job under a Profiler with the default settings."""
    with TemporaryDirectory() as folder:
        _finish(_start(folder, lambda: job(Profiler(folder="run"), *arguments)), folder)
        analysis = analyse(f"{folder}/run", None, None)
    steps = {one.name: one.step_s for one in analysis.streams if one.step_count}
    return Outcome(analysis.report["findings"], steps, sum(one.wall_s for one in analysis.streams))


def py_spy_lines(job, *arguments):
    """Ranks the job's own lines by py-spy's samples, workers included. Ours neither samples nor traces."""

    def run():
        attached.wait()
        job(Profiler(folder="run", trace_streams=[], sample_stacks=False), *arguments)

    attached = _FORK.Event()
    with TemporaryDirectory() as folder:
        process, output = _start(folder, run), Path(folder, "stacks")
        options = [
            "--subprocesses",
            "--nonblocking",
            "--full-filenames",
            "--format",
            "raw",
            "--output",
            output,
        ]
        command = [Path(sys.executable).with_name("py-spy"), "record", "--pid", str(process.pid), *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as spy:
            spy.stdout.readline()  # says that it is sampling
            attached.set()
            _finish(process, folder)
        stacks = output.read_text().splitlines() if output.exists() else []  # ptrace may be refused
    samples = Counter()
    for stack, _, count in (line.rpartition(" ") for line in stacks):
        own = [(file, int(line)) for file, line in _FRAME.findall(stack) if file.startswith(_HERE)]
        # A worker's stack begins with the loop's frames, as they were at the fork.
        if own and own[-1][0] != __file__:
            samples[own[-1]] += int(count)
    return [line for line, _ in samples.most_common()]


def _start(folder, run):
    def child():
        os.chdir(folder)
        with open("output.txt", "w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        torch.manual_seed(0)
        run()

    sys.stdout.flush()
    process = _FORK.Process(target=child)
    process.start()
    return process


def _finish(process, folder):
    process.join()
    if process.exitcode:
        raise RuntimeError(f"the job failed:\n{Path(folder, 'output.txt').read_text()[-2000:]}")
