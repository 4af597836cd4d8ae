"""What traced cycles cost the loop, against bare torch.profiler with the same flags."""

import gc
import tempfile
from functools import partial

import torch
from composer import Callback

from composer_loopprof import JSONTraceHandler, Profiler, cyclic_schedule

from .jobs import StepEnds, fit, no_profiler, step_seconds, transformer_job, warm_up
from .measure import Estimate, interleaved, show
from .turns import line_up, ratio

SKIP, WAIT, WARMUP, ACTIVE = 2, 1, 1, 4
LENGTH = WAIT + WARMUP + ACTIVE
ROUNDS, LONG_ROUNDS = 30, 8


class BareTorch(Callback):
    """Runs, stops and exports over the same steps."""

    def __init__(self, folder):
        self.folder = folder

    def batch_checkpoint(self, state, logger):
        done = int(state.timestamp.batch) - SKIP
        if done > 0 and done % LENGTH == 0:
            self.session.stop_trace()
            self.session.export_chrome_trace(f"{self.folder}/{done}.json")
            del self.session
        elif done > 0 and done % LENGTH == WAIT and done < 3 * LENGTH:
            self.session = torch.profiler.profile(profile_memory=True, with_flops=True)
            self.session.prepare_trace()
        elif done > 0 and done % LENGTH == WAIT + WARMUP:
            self.session.start_trace()


class LineUp(Callback):
    """Begins the turns after some steps."""

    def __init__(self, steps):
        self.steps = steps

    def batch_end(self, state, logger):
        if state.timestamp.batch == self.steps:
            line_up()


def loop_seconds(cycles, make_profiler, *callbacks):
    """The last save falls into one more step."""
    warm_up(transformer_job(SKIP + LENGTH), make_profiler, *callbacks)  # a further step would open a cycle
    return step_seconds(transformer_job(SKIP + cycles * LENGTH + 1), make_profiler, *callbacks)[SKIP:]


def profiler(cycles, has_handler, folder):
    schedule = cyclic_schedule(SKIP, WAIT, WARMUP, ACTIVE, cycles)
    return Profiler(schedule, [JSONTraceHandler(folder)] if has_handler else [], folder=folder)


def untraced():
    return sum(loop_seconds(3, no_profiler))


def bare():
    with tempfile.TemporaryDirectory() as folder:
        return sum(loop_seconds(3, no_profiler, BareTorch(folder)))


def ours(has_handler):
    return sum(loop_seconds(3, partial(profiler, 3, has_handler)))


def last_cycle(cycles):
    """Times a job's last cycle. Only that one runs in turns, so that it can be paired with another job's."""
    make_profiler, ends = partial(profiler, cycles, True), StepEnds()
    steps = SKIP + cycles * LENGTH + 1
    warm_up(transformer_job(SKIP + LENGTH), make_profiler)
    fit(transformer_job(steps), make_profiler, LineUp(steps - LENGTH), ends, before=gc.collect)
    return ends.times[-1] - ends.times[-1 - LENGTH]


def main():
    jobs = {
        "none": untraced,
        "ours": partial(ours, False),
        "ours with `JSONTraceHandler`": partial(ours, True),
    }
    # Each as a share of the job under bare torch.profiler.
    times = interleaved({name: partial(ratio, job, bare) for name, job in jobs.items()}, ROUNDS)
    floor = times.paired(lambda one: 1 / one["none"] - 1)
    rows = [("added to the steps of three cycles by bare torch.profiler", f"{floor:.0%}", "", None)]
    for name in ("ours", "ours with `JSONTraceHandler`"):
        added = times.paired(lambda one, name=name: (one[name] - one["none"]) / (1 - one["none"]))
        rows.append((f"added by {name}, against that", f"{added:.2f|x}", "1.2x", added.at_most(1.2)))
    growth = Estimate.of([ratio(partial(last_cycle, 30), partial(last_cycle, 1)) for _ in range(LONG_ROUNDS)])
    show([*rows, ("the 30th cycle against the first", f"{growth:.2f|x}", "1.2x", growth.at_most(1.2))])


if __name__ == "__main__":
    main()
