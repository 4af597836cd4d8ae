"""Every view shows the same step time."""

import csv
import io
import json

from pytest import approx

from benchmarks.simulated import write_run
from composer_loopprof import Profiler, load
from composer_loopprof.text import duration
from tests.analysis.support import add, on_a_gpu
from tests.views.page.reading import page_of


def test_it_leaves_out_start_up_and_spreads_the_time_between_steps(clock, capsys, loopprof):
    with Profiler(folder="run", torch_prof=False, sample_stacks=False) as profiler:
        for number in range(50):
            with profiler.step():
                clock.advance(0.1 if number else 20)
            if number == 30:
                clock.advance(1)
    summary = load("run")
    assert summary.to_dict()["streams"]["train"]["step_s"] == approx(0.12, rel=0.002)
    assert "step time 120 ms" in capsys.readouterr().err and "step time 120 ms" in str(summary)
    [row] = [row for row in csv.DictReader(io.StringIO(summary.to_csv())) if row["kind"] == "step"]
    assert float(row["value"]) == approx(0.12, rel=0.002)
    assert page_of(summary.to_html())["streams"][0]["step_s"] == approx(0.12, rel=0.002)
    compared = json.loads(loopprof("compare", "run", "run", "--format", "json")[1])["streams"]["train"]
    assert (compared["a_step_s"], compared["b_step_s"]) == approx((0.12, 0.12), rel=0.002)


def test_on_a_gpu_it_is_the_gpus():
    assert "step time 135 ms on the GPU" in str(load(write_run("run", device=on_a_gpu(forward=0.1))))


def test_a_comparison_that_cuts_a_stall_down_also_gives_the_step_time(loopprof):
    write_run("a", steps=200)
    write_run("b", steps=200, plant=add("data", 10, steps=100))
    text = " ".join(loopprof("compare", "a", "b")[1].split())
    step_times = [duration(load(run).to_dict()["streams"]["train"]["step_s"]) for run in "ab"]
    assert "no change beyond noise" in text and f"a step takes {' -> '.join(step_times)}." in text
