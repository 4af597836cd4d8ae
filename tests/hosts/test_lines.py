"""On every host, the line that is named is the user's, and not the trainer's."""

import time

import pytest

from composer_loopprof import Profiler

from .jobs import TRAINERS, job_of

pytestmark = pytest.mark.usefixtures("on_a_free_machine")


def upload(place):
    if place == "callback":
        time.sleep(0.08)


@pytest.mark.parametrize("host", [*TRAINERS, "composer"])
def test_a_slow_callback_has_its_line(host):
    job, profiler = job_of(host)(upload), Profiler(folder="run", trace_streams=[])
    job.attach(profiler)
    job.run()
    [found] = [row for row in profiler.summary().to_dict()["findings"] if row["kind"] == "slow_callback"]
    assert found["where"] == {
        "file": __file__,
        "line": upload.__code__.co_firstlineno + 2,
        "function": "upload",
    }
