"""What `auto_schedule()` adds to real jobs of 30 s on a GPU, and what their reports say that it added.

python -m benchmarks.gpu.whole_job [ROUNDS]

Each run has a process of its own, so that it pays for starting CUPTI, and none inherits it.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import torch

from composer_loopprof import Profiler, auto_schedule, load

from ..measure import interleaved, show
from .training import composer_trainer, fit_plain, gpt2, image_batches, image_loss, resnet, token_batches

SECONDS, WARM_UP_STEPS = 30, 10
_context = multiprocessing.get_context("forkserver")


def gpt2_under_composer(profiler, steps):
    return composer_trainer(gpt2(), token_batches(steps), profiler=profiler).fit


def resnet_in_a_plain_loop(profiler, steps):
    return partial(fit_plain, profiler, resnet(), image_batches(steps), image_loss)


def seconds_of(fit):
    torch.cuda.synchronize()
    began = time.perf_counter()
    fit()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def run(job, steps, is_profiled):
    """Gives the job's seconds, and the cost that its report states."""
    job(None, WARM_UP_STEPS)()  # loading the kernels takes seconds, and not the same in each process
    if not is_profiled:
        return seconds_of(job(None, steps)), None
    with TemporaryDirectory() as folder:
        seconds = seconds_of(job(Profiler(auto_schedule(), folder=folder), steps))
        return seconds, load(folder).to_dict()["overhead"]["total_s"]


def in_a_new_process(*arguments):
    with ProcessPoolExecutor(1, _context) as process:
        return process.submit(run, *arguments).result()


def rows_of(job, rounds):
    steps = round(SECONDS * 40 / in_a_new_process(job, 40, False)[0])
    stated = []

    def profiled():
        seconds, stated_s = in_a_new_process(job, steps, True)
        stated.append(stated_s)
        return seconds

    seconds = interleaved({"off": lambda: in_a_new_process(job, steps, False)[0], "on": profiled}, rounds)
    added = seconds.paired(lambda one: one["on"] / one["off"] - 1)
    name = job.__name__.replace("_", " ")
    yield (
        f"{name}: added to {steps} steps in {seconds['off']:.1f} s",
        f"{added:+.1%}",
        "+1.5%",
        added.at_most(0.015),
    )
    yield "the cost that its reports state", ", ".join(f"{s / seconds['off']:.1%}" for s in stated), "", None


def main(rounds=3):
    _context.set_forkserver_preload(
        ["benchmarks.gpu.training", "composer", "transformers.models.gpt2.modeling_gpt2"]
    )
    jobs = [resnet_in_a_plain_loop, *([gpt2_under_composer] if find_spec("composer") else [])]
    show([row for job in jobs for row in rows_of(job, rounds)])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
