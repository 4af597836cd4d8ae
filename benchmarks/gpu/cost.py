"""What the profiler costs on a GPU, and whether steps stay slower after a cycle.

Run it in a process of its own: CUPTI stays attached from the first cycle on.
"""

import tempfile
from functools import partial

import torch

from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.record import clock

from ..measure import Estimate, interleaved, show
from .synthetic import COMPUTE_BOUND, LAUNCH_BOUND, Card, plain

JOBS = {"compute-bound": COMPUTE_BOUND, "launch-bound": LAUNCH_BOUND}
WARM_UP_STEPS = 5


def step_s(job, card, profiler=None):
    """Gives the mean step from the end of the warm-up on, with the GPU's queue empty at both ends."""
    times = []

    def on_step(number):
        if number in (WARM_UP_STEPS, card.steps - 1):
            torch.cuda.synchronize()
            times.append(clock.now())

    plain(job, card, profiler, on_step)
    return (times[1] - times[0]) / 1e9 / (card.steps - 1 - WARM_UP_STEPS)


def untraced_step_s(job, card):
    with tempfile.TemporaryDirectory() as folder:
        return step_s(job, card, Profiler(folder=folder, trace_streams=[], quiet=True))


def cycle_s(card):
    """Runs one cycle, and gives what its report says that the profiler cost."""
    with tempfile.TemporaryDirectory() as folder:
        schedule = cyclic_schedule(skip_first=WARM_UP_STEPS, active=2)
        plain(LAUNCH_BOUND, card, Profiler(schedule, folder=folder, quiet=True))
        return load(folder).to_dict()["overhead"]["total_s"]


def measure(card, rounds):
    """Gives the rows of the table."""
    rows, before = [], {}
    for name, job in JOBS.items():
        variants = {"off": partial(step_s, job, card), "on": partial(untraced_step_s, job, card)}
        seconds = interleaved(variants, rounds)
        ratio, before[name] = seconds.paired(lambda one: one["on"] / one["off"]), seconds["off"]
        measured = f"{name} step of {1000 * seconds['off']:.1f} ms, timed against not"
        rows.append((measured, f"{ratio:.3f|x}", "at most 1.01x", ratio.at_most(1.01)))
    costs = [cycle_s(card) for _ in range(2)]
    rows.append(
        ("a run with one cycle: the first, the second", "{:.2f} s, {:.2f} s".format(*costs), "", None)
    )
    for name, job in JOBS.items():
        ratio = Estimate.of([step_s(job, card) / before[name] for _ in range(rounds)])
        rows.append(
            (f"{name} step with no profiler, after a cycle against before", f"{ratio:.3f|x}", "", None)
        )
    return rows


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}")
    show(measure(Card(), rounds=9))
