"""What traced cycles cost the loop, against bare torch.profiler with the same flags."""

import tempfile

import torch
from composer import Callback

from composer_loopprof import JSONTraceHandler, Profiler, cyclic_schedule

from .jobs import step_seconds, transformer_job
from .measure import Estimate, interleaved, show

SKIP, WAIT, WARMUP, ACTIVE = 2, 1, 1, 4
LENGTH = WAIT + WARMUP + ACTIVE
ROUNDS = 15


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


def loop_seconds(cycles, make_profiler, *callbacks):
    """The last save falls into one more step."""
    return step_seconds(transformer_job(SKIP + cycles * LENGTH + 1), make_profiler, *callbacks)[SKIP:]


def ours(cycles, has_handler):
    schedule = cyclic_schedule(SKIP, WAIT, WARMUP, ACTIVE, cycles)
    return lambda folder: Profiler(schedule, [JSONTraceHandler(folder)] if has_handler else [], folder=folder)


def bare():
    with tempfile.TemporaryDirectory() as folder:
        return sum(loop_seconds(3, lambda _: None, BareTorch(folder)))


def thirtieth_over_first():
    steps = loop_seconds(30, ours(30, True))[WAIT:]
    cycles = [sum(steps[at : at + LENGTH]) for at in range(0, 30 * LENGTH, LENGTH)]
    return cycles[-1] / cycles[0]


def main():
    times = interleaved(
        {
            "none": lambda: sum(loop_seconds(3, lambda _: None)),
            "bare": bare,
            "ours": lambda: sum(loop_seconds(3, ours(3, False))),
            "ours with `JSONTraceHandler`": lambda: sum(loop_seconds(3, ours(3, True))),
        },
        ROUNDS,
    )
    floor = times.paired(lambda one: one["bare"] - one["none"])
    rows = [
        ("the steps of three cycles, no profiler", f"{times['none']:.2f} s", "", None),
        ("added by bare torch.profiler", f"{floor:.2f| s}", "", None),
    ]
    for name in ("ours", "ours with `JSONTraceHandler`"):
        ratio = times.paired(lambda one, name=name: (one[name] - one["none"]) / (one["bare"] - one["none"]))
        rows.append((f"added by {name}, against that", f"{ratio:.2f|x}", "1.2x", ratio.at_most(1.2)))
    growth = Estimate.of([thirtieth_over_first() for _ in range(3)])
    show([*rows, ("the 30th cycle against the first", f"{growth:.2f|x}", "1.2x", growth.at_most(1.2))])


if __name__ == "__main__":
    main()
