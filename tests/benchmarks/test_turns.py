"""Two benchmarked jobs take turns: neither runs, or is timed, while the other does."""

import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from benchmarks.turns import in_turns, line_up, own_time
from tests.support import forked
from tests.support.processes import has_ended, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it pins its own process to a core")


@pytest.fixture(autouse=True)
def with_the_imports_that_other_tests_share():
    forked.start_server()


def run_for(seconds):
    """Gives the wall time that passed during so much of its own, and the id of a child that it leaves."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    line_up()
    began, own_began = time.perf_counter(), own_time()
    while own_time() < own_began + seconds:
        pass
    return began, time.perf_counter(), child.pid


def name_and_start(name):
    line_up()
    return name, time.perf_counter()


def fail():
    line_up()
    raise RuntimeError


def test_the_jobs_own_times_do_not_overlap_and_their_children_are_ended():
    began, ended, children = zip(*in_turns(partial(run_for, 0.5), partial(run_for, 0.5)), strict=True)
    assert max(began) < min(ended)
    assert max(ended) - min(began) > 0.9
    wait_for(lambda: all(map(has_ended, children)))


def test_each_job_begins_in_one_of_two_rounds_and_keeps_its_place_in_the_result(monkeypatch):
    monkeypatch.setattr("benchmarks.turns.TURN_S", 60)  # so that a job ends in its first turn
    rounds = [dict(in_turns(partial(name_and_start, "a"), partial(name_and_start, "b"))) for _ in range(2)]
    assert [list(began) for began in rounds] == [["a", "b"], ["a", "b"]]
    assert {min(began, key=began.get) for began in rounds} == {"a", "b"}


def test_a_job_that_fails_is_an_error():
    with pytest.raises((EOFError, psutil.NoSuchProcess)):
        in_turns(fail, partial(run_for, 0.1))
