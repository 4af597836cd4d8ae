"""The time that a profiler adds to a step that it does not trace."""

import logging
import os
from statistics import fmean
from unittest import mock

import composer.profiler
import torch

from composer_loopprof import Profiler, cyclic_schedule

from .jobs import DEVICE, step_seconds, tiny_job
from .measure import interleaved, show

STEPS, ROUNDS = 500, 21  # a round is long enough to include the record's writer


class DoesNothing:
    remote_filenames = ()

    def bind_to_state(self, state):
        pass

    def marker(self, name, actions=(), categories=()):
        return self

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass

    start = finish = __enter__


def composers(folder):
    schedule = composer.profiler.cyclic_schedule(skip_first=10**9)
    handler = composer.profiler.JSONTraceHandler(f"{folder}/json")
    return composer.profiler.Profiler(schedule, [handler], torch_prof_folder=f"{folder}/torch")


def mean_step(make_profiler, engine_debug=""):
    with mock.patch.dict(os.environ, ENGINE_DEBUG=engine_debug):
        return 1000 * fmean(step_seconds(tiny_job(STEPS), make_profiler)[20:])


def ours(folder):
    return Profiler(cyclic_schedule(skip_first=10**9), folder=folder)


def main():
    logging.getLogger("composer_loopprof").setLevel(logging.ERROR)
    times = interleaved(
        {
            "none": lambda: mean_step(lambda _: None),
            "floor": lambda: mean_step(lambda _: DoesNothing()),
            "theirs": lambda: mean_step(composers),
            "ours": lambda: mean_step(ours),
            # Without this variable we spare the engine its debug lines, which offsets our own cost.
            "none, debugging": lambda: mean_step(lambda _: None, "1"),
            "ours, debugging": lambda: mean_step(ours, "1"),
        },
        ROUNDS,
    )
    floor, theirs, net = (times[name] - times["none"] for name in ("floor", "theirs", "ours"))
    own = times["ours, debugging"] - times["none, debugging"]

    def against_theirs(added):
        ratio = f"{theirs / added:.1f}x less" if added > theirs / 100 else "nothing"
        return f"{added:.2f} ms, {ratio}", "5x less", added <= theirs / 5

    device = torch.cuda.get_device_name() if DEVICE == "gpu" else "CPU"
    show(
        [
            (f"untraced step on {device}, no profiler", f"{times['none']:.2f} ms", "", None),
            ("added by a profiler object that does nothing", f"{floor:.2f} ms", "", None),
            ("added by Composer's profiler", f"{theirs:.2f} ms", "", None),
            ("added by ours", *against_theirs(net)),
            ("added by ours, with `ENGINE_DEBUG=1` on both sides", *against_theirs(own)),
        ]
    )


if __name__ == "__main__":
    main()
