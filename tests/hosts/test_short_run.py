"""`--steps` ends each host's job in mid-training."""

from pathlib import Path

import pytest

from composer_loopprof import Profiler, load

from ..support import forked
from ..support.short_runs import in_a_short_run
from .jobs import TRAINERS, job_of
from .jobs.parts import BATCHES, nothing


def train_briefly(host, steps):
    kind = job_of(host)

    def train():
        job = kind(nothing)
        job.attach(Profiler(folder="run"))
        try:
            job.run()
        finally:
            with open("later.log", "a") as log:
                log.write("the script went on")

    state = in_a_short_run(train, steps)
    assert (state.steps, state.is_over) == (steps, True)


@pytest.mark.parametrize(
    ("host", "steps"), [*((host, BATCHES + 1) for host in ("plain", "composer", *TRAINERS)), ("plain", 1)]
)
def test_it_ends_after_so_many_steps_with_a_trace(host, steps):
    job_of(host)  # skips a trainer that is not installed
    # Newer torch refuses a backward pass in the fork of a process that has run one, as this one may have.
    forked.run(train_briefly, host, steps)
    report = load("run").to_dict()
    assert report["state"] == "finished"
    assert report["streams"]["train"]["steps"] == steps and not report["warnings"]
    assert [(trace["stream"], trace["steps"]) for trace in report["traces"]] == [("train", [steps - 1])]
    assert [path.name for path in Path().iterdir()] == ["run"]
