"""The time that a profiler adds to a step that it does not trace."""

import logging
import os
from functools import partial
from statistics import fmean
from unittest import mock

import composer.profiler
import torch

from composer_loopprof import Profiler, cyclic_schedule

from .jobs import DEVICE, step_seconds, tiny_job
from .measure import interleaved, show

STEPS, ROUNDS = 500, 21  # a round is long enough to include the record's writer


def composers(folder):
    schedule = composer.profiler.cyclic_schedule(skip_first=10**9)
    handler = composer.profiler.JSONTraceHandler(f"{folder}/json")
    return composer.profiler.Profiler(schedule, [handler], torch_prof_folder=f"{folder}/torch")


def mean_step(make_profiler):
    with mock.patch.dict(os.environ, ENGINE_DEBUG="1"):
        return 1000 * fmean(step_seconds(tiny_job(STEPS), make_profiler)[20:])


def ours(folder):
    return Profiler(cyclic_schedule(skip_first=10**9), folder=folder)


def main():
    logging.getLogger("composer_loopprof").setLevel(logging.ERROR)
    # Without ENGINE_DEBUG we spare Composer's engine its debug lines, which would offset our own cost.
    variants = {"none": lambda _: None, "theirs": composers, "ours": ours}
    times = interleaved({name: partial(mean_step, make) for name, make in variants.items()}, ROUNDS)
    theirs = times.paired(lambda one: one["theirs"] - one["none"])
    added = times.paired(lambda one: one["ours"] - one["none"])
    share = times.paired(lambda one: (one["ours"] - one["none"]) / (one["theirs"] - one["none"]))
    device = torch.cuda.get_device_name() if DEVICE == "gpu" else "CPU"
    show(
        [
            (f"untraced step on {device}, no profiler", f"{times['none']:.2f} ms", "", None),
            ("added by Composer's profiler", f"{theirs:.2f| ms}", "", None),
            ("added by ours", f"{added:.2f| ms}", "", None),
            ("ours as a share of theirs", f"{share:.1%}", "a seventh", share.at_most(1 / 7)),
        ]
    )


if __name__ == "__main__":
    main()
