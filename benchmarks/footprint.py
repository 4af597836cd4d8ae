"""The training process's memory and the record's size, over a long run and over many cycles."""

import gc
from pathlib import Path
from statistics import mean

import psutil
from composer import Callback

from composer_loopprof import Profiler, cyclic_schedule, load

from .jobs import fit, tiny_job, transformer_job
from .measure import show

EARLY, LATE = 10_000, 100_000
CYCLES, WAIT, WARMUP, ACTIVE = 50, 1, 1, 4
CYCLE_STEPS = WAIT + WARMUP + ACTIVE


class Probe(Callback):
    def __init__(self):
        self.resident = {}

    def profiler(self, folder):
        self.folder = Path(folder)
        return Profiler(folder=folder)

    def batch_checkpoint(self, state, logger):
        if (step := state.timestamp.batch.value) in (EARLY, LATE):
            gc.collect()
            self.resident[step] = psutil.Process().memory_info().rss
            self.record_bytes = sum(path.stat().st_size for path in self.folder.rglob("*.record"))


class CycleProbe(Callback):
    """Reads the memory in the untraced step that follows each cycle."""

    def __init__(self):
        self.resident = []

    def profiler(self, folder):
        self.folder = Path(folder)
        schedule = cyclic_schedule(wait=WAIT, warmup=WARMUP, active=ACTIVE, repeat=CYCLES)
        return Profiler(schedule, folder=folder, torch_prof_record_shapes=True)

    def batch_checkpoint(self, state, logger):
        if state.timestamp.batch.value % CYCLE_STEPS == 1:
            self.resident.append(psutil.Process().memory_info().rss)

    def close(self, state, logger):
        if not self.folder.exists():  # Composer closes its callbacks again at exit
            return
        self.trace_bytes = [
            Path(trace["path"]).stat().st_size for trace in load(self.folder).to_dict()["traces"]
        ]


def long_run():
    probe = Probe()
    fit(tiny_job(LATE), probe.profiler, probe)
    growth, per_step = (probe.resident[LATE] - probe.resident[EARLY]) / 1e6, probe.record_bytes / LATE
    return [
        ("memory at 100,000 steps against 10,000", f"{growth:+.1f} MB", "under 5 MB", growth < 5),
        ("run record on disk", f"{per_step:.0f} bytes a step", "300", per_step <= 300),
    ]


def many_cycles():
    probe = CycleProbe()
    gc.disable()
    fit(transformer_job(CYCLES * CYCLE_STEPS + 1), probe.profiler, probe)
    gc.enable()
    growth, sizes = (probe.resident[CYCLES] - probe.resident[2]) / 1e6, probe.trace_bytes
    traces = f"{len(sizes)}, of {mean(sizes) / 1e6:.1f} MB each"
    return [
        (
            "memory after 50 cycles against two, with `gc.disable()`",
            f"{growth:+.1f} MB",
            "20 MB",
            growth <= 20,
        ),
        ("their traces", traces, "all", len(sizes) == CYCLES),
    ]


def main():
    show([*many_cycles(), *long_run()])  # cycles first, or they would fill the memory that the long run frees


if __name__ == "__main__":
    main()
