"""Simulated runs: each test says what its job did, and reads the report."""

from pathlib import Path

import numpy as np

from benchmarks.simulated import CALLBACKS, write_run
from composer_loopprof import load
from composer_loopprof.phases import PHASES
from composer_loopprof.store import frames
from composer_loopprof.store.names import RECORDS
from composer_loopprof.store.schema import COUNTERS, SAMPLE, Chunk, pack


def report_of(plant=None, steps=200, ranks=1, rank=None, **options):
    return load(write_run("run", ranks, steps, plant, **options), rank=rank).to_dict()


def findings_of(*arguments, **options):
    return report_of(*arguments, **options)["findings"]


def add_counters(counters, folder="run", events=()):
    """Adds readings to a simulated run, four a second. A value may be a function of the time."""
    (path,) = Path(folder, RECORDS).glob("*.record")
    times = np.arange(0.25, load(folder).to_dict()["streams"]["train"]["wall_s"], 0.25)
    samples = [
        (time, COUNTERS.index(tuple(name.rsplit("/", 1))), value(time) if callable(value) else value)
        for time in times
        for name, value in counters.items()
    ]
    frames.append(path, Chunk(samples=pack(np.array(samples, SAMPLE)), events=list(events)))
    return load(folder).to_dict()


def named(findings):
    return [(finding["kind"], finding["subject"]) for finding in findings]


def add(name, seconds, steps=slice(None), ranks=slice(None)):
    def plant(times):
        times[name][ranks, steps] += seconds

    return plant


def together(*plants):
    return lambda times: [plant(times) for plant in plants]


def tiny(times):
    """Steps of 3 ms, of which the loader and a progress bar take a good part."""
    for name in PHASES:
        times[name] /= 25
    times["data"] *= 8
    times[CALLBACKS[0]] *= 3


def busy_machine(seed):
    """As with eight busy processes on two cores: after every 4 ms of work, a wait of about 12 ms."""

    def plant(times):
        random = np.random.default_rng(seed)
        for name in (*PHASES, *CALLBACKS):
            waits = random.poisson(times[name] / 0.004)
            times[name] += random.gamma(3 * waits, 0.004)

    return plant


def on_a_gpu(**changes):
    """Device times that equal the host's, except in the given phases."""
    return lambda times: {
        phase: np.full_like(times[phase], changes[phase]) if phase in changes else times[phase]
        for phase in PHASES
    }
