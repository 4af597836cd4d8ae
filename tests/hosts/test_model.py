"""What every host says about its model and its throughput."""

import time

import pytest
from pytest import approx

from composer_loopprof import Profiler, cyclic_schedule

from .jobs import TRAINERS, job_of
from .jobs.parts import Net
from .reading import streams
from .test_contract import run


@pytest.fixture(params=["plain", *TRAINERS, "composer"])
def make_job(request):
    return job_of(request.param)


def test_samples_a_second(make_job, profiler, plant):
    job = run(make_job(plant(forward=100, eval_forward=200)), profiler)
    rates = {name: stream["throughput"]["samples_per_s"] for name, stream in streams(profiler).items()}
    assert rates == approx({"train": 1 / 100, job.eval_stream: 1 / 200}, rel=0.02)


def test_delays_come_back_under_their_module(make_job):
    def on(place):
        time.sleep({"forward": 0.02, "backward": 0.04}.get(place, 0))

    profiler = Profiler(cyclic_schedule(warmup=1, active=2), folder="run")
    job = run(make_job(on), profiler)
    stream = streams(profiler)["train"]
    rows = {row["name"]: row for row in stream["modules"]}
    name = next(name for name, module in job.model.named_modules() if isinstance(module, Net))
    (net,) = (row for row in rows.values() if row["name"].endswith(name) and row["type"] == "Net")
    first, last = (rows[f"{net['name']}.{child}".lstrip(".")] for child in ("first", "last"))
    assert net["forward_s"] - first["forward_s"] - last["forward_s"] >= 0.02
    assert net["backward_s"] - first["backward_s"] - last["backward_s"] >= 0.04
    assert (first["flops"], last["flops"], stream["throughput"]["flops_per_step"]) == (128, 48, 176)
