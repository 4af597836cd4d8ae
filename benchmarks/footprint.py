"""The training process's memory and the record's size, over a long run."""

import gc
from pathlib import Path

import psutil
from composer import Callback

from composer_loopprof import Profiler

from .jobs import fit, tiny_job
from .measure import show

EARLY, LATE = 10_000, 100_000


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


def main():
    probe = Probe()
    fit(tiny_job(LATE), probe.profiler, probe)
    growth, per_step = (probe.resident[LATE] - probe.resident[EARLY]) / 1e6, probe.record_bytes / LATE
    show(
        [
            ("memory at 100,000 steps against 10,000", f"{growth:+.1f} MB", "under 5 MB", growth < 5),
            ("run record on disk", f"{per_step:.0f} bytes a step", "300", per_step <= 300),
        ]
    )


if __name__ == "__main__":
    main()
