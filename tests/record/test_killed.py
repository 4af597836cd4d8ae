"""Jobs that are killed, in processes of their own."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from composer_loopprof import Profiler, cyclic_schedule, load
from tests.support import forked
from tests.support.loop import fit
from tests.support.processes import has_ended, wait_for
from tests.support.traces import traced_steps


def job_that_waits_in_step_six(is_profiled):
    def wait():
        Path("waiting").touch()
        time.sleep(300)

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # as Composer does
    if is_profiled:
        fit(Profiler(cyclic_schedule(warmup=1, active=3, repeat=0), folder="run"), 12, at={6: wait})
    else:
        wait()


def signalled(number, is_profiled):
    with forked.started(job_that_waits_in_step_six, is_profiled) as [job]:
        wait_for(Path("waiting").exists)
        Path("waiting").unlink()
        if is_profiled:
            wait_for(lambda: traced_steps("run"))
        for process in (*psutil.Process(job.pid).children(), job):  # as a terminal or a scheduler does
            os.kill(process.pid, number)
        return forked.exit_codes([job])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_partial_cycle_and_keeps_the_exit_status(number):
    assert signalled(number, is_profiled=True) == signalled(number, is_profiled=False) != [0]
    assert traced_steps("run") == [[1, 2, 3], [5, 6]]
    report = load("run").to_dict()
    assert report["traces"][-1]["partial"]
    assert report["streams"]["train"]["steps"] == 7, "a `for` loop cannot tell an exception from a `break`"


def test_sigkill_leaves_whole_files_and_no_process(loopprof):
    with forked.started(job_that_waits_in_step_six, True) as [job]:
        wait_for(Path("waiting").exists)
        wait_for(lambda: load("run").to_dict()["streams"].get("train", {}).get("steps") == 6)
        helpers = [child.pid for child in psutil.Process(job.pid).children()]
        assert helpers
        job.kill()
        job.join()
        wait_for(lambda: all(map(has_ended, helpers)))
    assert load("run").to_dict()["streams"]["train"]["steps"] == 6
    assert traced_steps("run") == [[1, 2, 3]]
    assert "gone" in loopprof("status", "run")[1]


def job_whose_files_cannot_grow():
    import logging

    logging.basicConfig(filename="log")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    fit(Profiler(cyclic_schedule(repeat=0), folder="run", torch_prof_with_stack=True), 15)


def test_a_trace_that_does_not_fit_leaves_no_half_written_file():
    forked.run(job_whose_files_cannot_grow)
    assert Path("log").read_text().count("loopprof: ") == 1
    assert not list(Path("run").rglob("*.json*")) and not list(Path("run").rglob("*.export"))
    assert load("run").to_dict()["streams"]["train"]["steps"] == 15
