"""The report's state of ended jobs. The page's tests have real jobs that hang and die."""

from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.simulated import write_run
from composer_loopprof import Profiler, load


def job(error=None):
    with suppress(KeyError), Profiler(torch_prof=False, folder="run") as profiler:
        for step in profiler.iterate(range(5)):
            if error and step == 3:
                raise error
    return profiler


@pytest.mark.parametrize(("error", "state"), [(None, "finished"), (KeyError, "failed")])
def test_an_ended_job_has_one_state_however_it_is_read(loopprof, error, state):
    summaries = [job(error).summary(), load("run"), load(Path("run").absolute().as_uri())]
    next(Path("run").glob("loopprof/*.heartbeat")).unlink()
    for summary in (*summaries, load("run")):
        assert summary.to_dict()["state"] == state
        assert f"State: {state}." in str(summary).partition("\n\n")[0]
    assert state in loopprof("status", "run")[1]


def test_a_failed_job_names_its_step_and_gives_no_all_clear():
    job(KeyError)
    text = " ".join(str(load("run")).split())
    assert "at step 3 of train" in text and "No finding" not in text


def test_it_is_not_guessed():
    assert load(write_run("old", steps=10)).to_dict()["state"] is None
    with Profiler(torch_prof=False, folder="run") as profiler:
        for _ in profiler.iterate(range(5)):
            pass
        assert profiler.summary().to_dict()["state"] == "running"
        assert load(Path("run").absolute().as_uri()).to_dict()["state"] is None
