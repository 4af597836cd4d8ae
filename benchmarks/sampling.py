"""Whether stack samples give a line its true share, beside py-spy's, and what they cost."""

import re
import subprocess
import sys
import time
from dataclasses import astuple
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from composer_loopprof import Profiler, load
from composer_loopprof.record.sampling.thread import interval_s
from tests.support import sampled_loops
from tests.support.sampled_loops import LOOPS, run, sampled_share

from .measure import Estimate, interleaved, show

SECONDS = 10
# Many short rounds, since the machine's speed drifts by more than the cost.
ROUND_S, ROUNDS = 0.25, 151
JOB_S, MOST_COST = 60, 0.005


def timed_share(name, *arguments, under=()):
    command = [*under, sys.executable, "-m", sampled_loops.__name__, name, str(SECONDS), *arguments]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return float(re.search(r"timed (\S+)", output)[1])


def ours(name, *refuse):
    with TemporaryDirectory() as folder:
        timed = timed_share(name, folder, *refuse)
        return sampled_share(load(folder)), timed


def py_spy(name):
    with TemporaryDirectory() as folder:
        program, output = Path(sys.executable).with_name("py-spy"), Path(folder, "stacks")
        options = ["record", "--nonblocking", "--idle", "--format", "raw", "--output", output, "--"]
        timed = timed_share(name, under=[program, *options])
        counts = [line.rpartition(" ") for line in output.read_text().splitlines() if ";run (" in line]
    inside = sum(int(count) for stack, _, count in counts if "python_part" in stack)
    return inside / sum(int(count) for _, _, count in counts), timed


def accuracy():
    for name in LOOPS:
        for how, measure in (("ptrace allowed", ours), ("ptrace refused", lambda name: ours(name, "refuse"))):
            sampled, timed = measure(name)
            is_near = abs(sampled - timed) <= 0.1
            yield f"{name}; {how}", f"{sampled:.0%} (timed: {timed:.0%})", "within 10 points", is_near
        yield f"{name}; py-spy", "{:.0%} (timed: {:.0%})".format(*py_spy(name)), "", None


def round_s(name, steps, profiler):
    """Times some steps, and the writing of their samples."""
    with profiler:
        began = time.perf_counter()
        run(name, profiler.iterate(range(steps)))
    return time.perf_counter() - began


def rounds_at_the_first_rate(name, steps):
    """All rounds of a variant are one run, since a run pays only once for reading each line that it meets."""
    first_rate = mock.patch(f"{interval_s.__module__}.interval_s", lambda age_s: interval_s(0))
    with TemporaryDirectory() as folder, first_rate:
        profiler = partial(Profiler, folder=folder, trace_streams=[], quiet=True)
        variants = {on: partial(round_s, name, steps, profiler(sample_stacks=on)) for on in (False, True)}
        return interleaved(variants, ROUNDS)


def rate_in(seconds):
    """Gives the mean rate of samples in a run of this length, as a share of the first rate."""
    age, count = 0.0, 0
    while age < seconds:
        age, count = age + interval_s(age), count + 1
    return count * interval_s(0) / seconds


def cost():
    for name in LOOPS:
        began = time.perf_counter()
        run(name, range(20))
        steps = round(20 * ROUND_S / (time.perf_counter() - began))
        first = rounds_at_the_first_rate(name, steps).paired(lambda one: one[True] / one[False] - 1)
        added = Estimate(*(rate_in(JOB_S) * value for value in astuple(first)))
        yield f"{name}; time added in a run's first seconds", f"{first:.2%}", "", None
        yield (
            f"{name}; scaled to a run of {JOB_S} s",
            f"{added:.2%}",
            f"{MOST_COST:.1%}",
            added.at_most(MOST_COST),
        )


def main():
    torch.set_num_threads(1)
    show([*accuracy(), *cost()])


if __name__ == "__main__":
    main()
