"""What every host says about its model and its throughput."""

import pytest
from pytest import approx

from .jobs import TRAINERS, job_of
from .reading import streams
from .test_contract import run


@pytest.fixture(params=["plain", *TRAINERS, "composer"])
def make_job(request):
    return job_of(request.param)


def test_samples_a_second(make_job, profiler, plant):
    job = run(make_job(plant(forward=100, eval_forward=200)), profiler)
    rates = {name: stream["throughput"]["samples_per_s"] for name, stream in streams(profiler).items()}
    assert rates == approx({"train": 1 / 100, job.eval_stream: 1 / 200}, rel=0.02)
