"""Composer turns SIGTERM into an exception of its own."""

import signal

import pytest

from composer_loopprof import Profiler, cyclic_schedule, load
from tests.support import forked
from tests.support.composer_job import At, trainer
from tests.support.traces import traced_steps


def job_signalled_in_step_six(number, profiler):
    send = At("after_forward", lambda state: state.timestamp.batch == 6 and signal.raise_signal(number))
    trainer(profiler, 12, callbacks=[send]).fit()


def exit_code(number, profiler):
    with forked.started(job_signalled_in_step_six, number, profiler) as job:
        return forked.exit_codes(job)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_partial_cycle_and_keeps_the_exit_status(number):
    profiler = Profiler(cyclic_schedule(warmup=1, active=3, repeat=0))
    assert exit_code(number, profiler) == exit_code(number, None) != [0]
    assert traced_steps("run") == [[1, 2, 3], [5, 6]]
    report = load("run").to_dict()
    assert report["streams"]["train"]["steps"] == 6 and report["traces"][-1]["partial"]
