"""The time that a profiler adds to a step that it does not trace."""

import logging
import os
from functools import partial
from statistics import fmean, median

import composer.profiler
import torch

from composer_loopprof import Profiler, cyclic_schedule

from .jobs import DEVICE, no_profiler, step_seconds, tiny_job, warm_up
from .measure import interleaved, show
from .turns import in_turns

STEPS, ROUNDS = 500, 11  # a round is long enough to include the record's writer


def composers(folder):
    schedule = composer.profiler.cyclic_schedule(skip_first=10**9)
    handler = composer.profiler.JSONTraceHandler(f"{folder}/json")
    return composer.profiler.Profiler(schedule, [handler], torch_prof_folder=f"{folder}/torch")


def ours(folder):
    return Profiler(cyclic_schedule(skip_first=10**9), folder=folder)


def mean_step_ms(make_profiler):
    logging.getLogger("composer_loopprof").setLevel(logging.ERROR)
    # Without it we spare Composer's engine its debug lines, which would offset our own cost.
    os.environ["ENGINE_DEBUG"] = "1"
    warm_up(tiny_job(20), make_profiler)
    return 1000 * fmean(step_seconds(tiny_job(STEPS), make_profiler)[20:])


def main():
    bare_steps = []

    def added_by(make_profiler):
        profiled, bare = in_turns(partial(mean_step_ms, make_profiler), partial(mean_step_ms, no_profiler))
        bare_steps.append(bare)
        return profiled / bare - 1

    added = interleaved({"theirs": partial(added_by, composers), "ours": partial(added_by, ours)}, ROUNDS)
    step_ms = median(bare_steps)
    theirs_ms = added.paired(lambda one: one["theirs"] * step_ms)
    ours_ms = added.paired(lambda one: one["ours"] * step_ms)
    share = added.paired(lambda one: one["ours"] / one["theirs"])
    device = torch.cuda.get_device_name() if DEVICE == "gpu" else "CPU"
    show(
        [
            (f"untraced step on {device}, no profiler", f"{step_ms:.2f} ms", "", None),
            ("added by Composer's profiler", f"{theirs_ms:.2f| ms}", "", None),
            ("added by ours", f"{ours_ms:.2f| ms}", "", None),
            ("ours as a share of theirs", f"{share:.1%}", "a seventh", share.at_most(1 / 7)),
        ]
    )


if __name__ == "__main__":
    main()
