"""Real Composer runs, with steps of 10 s on the clock."""

import json

from composer_loopprof import Profiler
from tests.support.composer_job import At, trainer


class Plots(At):
    pass


def test_two_runs_of_one_job_pass_and_a_regression_of_a_fifth_fails(clock, loopprof, on_a_free_machine):
    def train(folder, *callbacks):
        profiler = Profiler(folder=folder, torch_prof=False)
        trainer(
            profiler, 30, lambda place: clock.advance(10 * (place == "forward")), callbacks=callbacks
        ).fit()

    train("first")
    train("second")
    train("slower", Plots("batch_end", lambda state: clock.advance(2)))

    status, out, _ = loopprof("compare", "first", "second", "--fail-above", 5)
    assert status == 0 and "no change beyond noise" in out
    status, out, _ = loopprof("compare", "first", "slower", "--fail-above", 10, "--format", "json")
    result = json.loads(out)["streams"]["train"]
    assert (status, result["cause"], round(result["change"], 1)) == (1, "Plots", 0.2)
