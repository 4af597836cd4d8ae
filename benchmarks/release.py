"""An untraced Composer step and three cycles, beside the first release. Each version has its own process."""

import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

from .measure import interleaved, show
from .released import COMMIT, ROOT, released_code

ROUNDS = 15
# What two runs of the same code differ by.
NOISE = 1.05


def use_code_in(folder):
    sys.path.insert(0, folder)
    logging.getLogger("composer_loopprof").setLevel(logging.ERROR)


def seconds(kind, options):
    """Runs in a version's process, so it imports the package only now."""
    from composer_loopprof import Profiler, cyclic_schedule

    from .jobs import step_seconds, tiny_job, transformer_job

    def profiler(schedule):
        return lambda folder: Profiler(schedule, folder=folder, **options)

    if kind == "step":
        return fmean(step_seconds(tiny_job(500), profiler(cyclic_schedule(skip_first=10**9)))[20:])
    return sum(step_seconds(transformer_job(21), profiler(cyclic_schedule(2, 1, 1, 4, 3)))[2:])


def process_for(folder):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_code_in, (str(folder),))


def run_in(process, kind, **options):
    return process.submit(seconds, kind, options).result()


def rows_of(kind, title, then, now):
    variants = {
        "then": partial(run_in, then, kind),
        "same": partial(run_in, now, kind, sample_stacks=False),
        "default": partial(run_in, now, kind),
    }
    interleaved(variants, 1)  # imports, and torch.profiler's first start
    times = interleaved(variants, ROUNDS)
    same = times.paired(lambda one: one["same"] / one["then"])
    default = times.paired(lambda one: one["default"] / one["then"])
    return [
        (f"{title}, under {COMMIT}", f"{1000 * times['then']:.2f} ms", "", None),
        ("today, without stack samples", f"{same:.3f|x}", f"{NOISE}x", same.at_most(NOISE)),
        ("today, with default settings", f"{default:.3f|x}", "", None),
    ]


def main():
    with released_code() as folder, process_for(folder) as then, process_for(ROOT) as now:
        rows = [
            *rows_of("step", "an untraced step", then, now),
            *rows_of("cycles", "three cycles", then, now),
        ]
    show(rows)


if __name__ == "__main__":
    main()
