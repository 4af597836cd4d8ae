"""A report without findings says what bounds the job, and what it could not see."""

from benchmarks import simulated
from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.store.schema import COMPILED

from .support import add, on_a_gpu, report_of


def text_of(plant=None, steps=200, **options):
    return " ".join(str(load(write_run("run", 1, steps, plant, **options))).split())


def test_a_healthy_run_says_what_bounds_it_and_what_was_checked():
    text = text_of()
    assert "bounds the job: a usual step of train spends most on backward (52%) and forward (30%)" in text
    assert "checked for waits for data" in text and "Not checked - " in text


def test_on_a_gpu_its_times_say_what_bounds_the_job():
    assert "spends most on forward" in text_of(device=on_a_gpu(forward=0.036, backward=0.005))


def test_a_step_that_is_unexplained_gets_no_all_clear():
    text = text_of(add("other", 0.45))
    assert "no all-clear: 90% of train is in no phase" in text and "bounds the job" not in text
    assert load("run").to_dict()["not_checked"][0].startswith("90% of train")


def test_time_in_no_phase_that_a_finding_explains_is_not_listed():
    report = report_of(add("other", 5, steps=slice(10, None, 20)))
    assert report["findings"] and not any("in no phase" in text for text in report["not_checked"])


def test_a_short_run_says_that_it_cannot_show_trends():
    assert any("the run has 7 steps apart from" in text for text in report_of(steps=10)["not_checked"])


def test_start_up_does_not_decide_what_bounds_the_job():
    text = text_of(add("other", 30, steps=0))
    assert "train spends most on backward (52%) and forward (30%)" in text and "in no phase" not in text


def test_a_compile_does_not_decide_what_bounds_the_job(monkeypatch):
    def rows_with_a_compile(*arguments, plain_rows=simulated._rows):
        rows = plain_rows(*arguments)
        rows["flags"][100] |= COMPILED
        return rows

    monkeypatch.setattr(simulated, "_rows", rows_with_a_compile)
    assert "spends most on backward (52%) and forward (30%)" in text_of(add("forward", 30, steps=100))
