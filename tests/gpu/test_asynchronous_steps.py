"""A host that runs ahead of its GPU waits in the wrong places. Every view must show what the GPU did."""

import csv
import gc
import io

import pytest
from pytest import approx

from composer_loopprof import auto_schedule, load
from composer_loopprof.text import duration
from composer_loopprof.views.html.data import page_data

from .steps import MS, Loop, first_row, kinds, ms

pytestmark = pytest.mark.usefixtures("on_a_free_machine")


def waits_in_the_optimizer(loop, backward_ms=60):
    def step(_):
        loop.phase("forward", 30, 5)
        loop.phase("backward", backward_ms, 8)
        with loop.profiler.marker("optimizer"):
            loop.gpu.wait()
            loop.gpu.launch(3 * MS, MS)
        loop.gpu.wait()

    return loop.run(step)


def test_every_view_ranks_by_device_time_and_json_keys_stay_the_hosts(gpu, capsys):
    train = waits_in_the_optimizer(Loop(gpu))["streams"]["train"]
    closing, summary = capsys.readouterr().err, load("run")

    phases = train["phases"]
    assert phases["optimizer"]["share"] > 0.8 and phases["optimizer"]["total_s"] == approx(7.9, rel=0.05)
    on_device = [phases[name]["device"]["p50_s"] for name in ("forward", "backward", "optimizer")]
    assert on_device == [ms(30), ms(60), ms(4)]
    assert sum(row["device"]["share"] for row in phases.values()) == approx(1)
    for text in (closing, str(summary)):
        phase, total, _, share = first_row(text, ["phase", "device", "share"])[:4]
        assert (phase, float(total), float(share[:-1])) == ("backward", approx(6, abs=0.1), approx(63, abs=2))
    row = next(row for row in csv.DictReader(io.StringIO(summary.to_csv())) if row["kind"] == "phase")
    assert (row["name"], float(row["p50_s"]), float(row["device_p50_s"])) == ("backward", ms(8), ms(60))
    [shown] = page_data(summary._analysis, [])["streams"]
    backward = shown["phases"]["backward"]
    assert (backward["share"], backward["host_s"]) == (approx(0.63, abs=0.02), approx(0.8, rel=0.05))
    assert shown["series"]["phases"]["backward"][50] == approx(60_000, rel=0.02)
    assert max(shown["flames"][-1]["tree"].children, key=lambda frame: frame.value).name == "backward"


def test_compare_names_the_phase_that_changed_on_the_gpu(gpu, loopprof):
    waits_in_the_optimizer(Loop(gpu, folder="a"))
    waits_in_the_optimizer(Loop(gpu, folder="b"), backward_ms=90)
    assert "Main cause: backward" in " ".join(loopprof("compare", "a", "b")[1].split())


def test_a_callback_that_only_waits_for_the_gpu_is_not_blamed(gpu):
    loop = Loop(gpu)

    def step(_):
        loop.forward_and_backward()
        with loop.callback("ReadsLoss"):
            gpu.wait()
        with loop.callback("WritesFile"):
            gpu.sleep(20 * MS)

    report = loop.run(step)
    assert kinds(report) == [("slow_callback", "WritesFile")]
    assert report["findings"][0]["seconds"] == approx(2, rel=0.05)
    rows = {
        row["name"]: (row["p50_s"], row["device"]["p50_s"]) for row in report["streams"]["train"]["callbacks"]
    }
    assert rows == {"ReadsLoss": (ms(77), ms(0)), "WritesFile": (ms(20), ms(20))}
    assert first_row(str(load("run")), ["callback", "device"])[0] == "WritesFile"


@pytest.mark.parametrize(("period", "kind"), [(1, "slow_callback"), (20, "stalls")])
def test_a_callback_that_is_slow_on_the_gpu_is_blamed(gpu, period, kind):
    loop = Loop(gpu)

    def step(number):
        loop.forward_and_backward()
        with loop.callback("EMA"):
            gpu.launch(40 * MS * period * (number % period == period - 1), 2 * MS)
        gpu.wait()

    report = loop.run(step)
    [finding] = report["findings"]
    assert (finding["kind"], finding["seconds"]) == (kind, approx(4, rel=0.05))
    assert finding["subject"].startswith("EMA")


@pytest.mark.parametrize(("data_ms", "waits", "lost_ms"), [(30, False, 15), (0, False, 0), (30, True, 0)])
def test_a_covered_wait_costs_time_if_it_uses_up_the_queue(gpu, data_ms, waits, lost_ms):
    loop = Loop(gpu, is_traced=True)

    def step(_):
        if waits:  # the host then has no lead to lose
            gpu.wait()
        loop.phase("forward", 10, 30)
        loop.phase("backward", 45, 10)

    report = loop.run(step, fetch=lambda: gpu.sleep(data_ms * MS), steps=40)
    lost_s = sum(finding["seconds"] for finding in report["findings"] if finding["kind"] == "input_bound")
    assert lost_s / 40 == ms(lost_ms, within=2)


def test_without_a_trace_a_covered_wait_is_not_passed_as_harmless(gpu):
    loop = Loop(gpu)
    report = loop.run(
        lambda _: loop.forward_and_backward() or gpu.wait() or gpu.launch(0.1), lambda: gpu.sleep(0.05)
    )
    assert kinds(report) == [] and any("may have run dry" in line for line in report["not_checked"])


@pytest.mark.parametrize("is_traced", [True, False])
def test_the_loaders_own_kernels_are_not_called_idle_time(gpu, is_traced):
    def transform():
        gpu.wait()
        gpu.launch(20 * MS)
        gpu.wait()

    loop = Loop(gpu, is_traced)
    report = loop.run(lambda _: loop.forward_and_backward(), fetch=transform, steps=40)
    assert "left the GPU idle" not in str(load("run"))
    if is_traced:
        assert kinds(report) == []
    else:
        assert "unless the loader runs transforms on the GPU" in report["findings"][0]["evidence"]


@pytest.mark.parametrize(("is_covered", "found"), [(True, []), (False, ["gc_pauses"])])
def test_garbage_collection_costs_only_what_queued_work_does_not_cover(gpu, is_covered, found):
    loop = Loop(gpu)

    class SlowToFree:
        def __del__(self):
            gpu.sleep(50 * MS)

    def step(number):
        loop.forward_and_backward()
        if not is_covered:
            gpu.wait()
        if number % 3 == 2:
            garbage = SlowToFree()
            garbage.itself = garbage
            del garbage
            gc.collect(1)
        gpu.wait()

    assert [kind for kind, _ in kinds(loop.run(step))] == found


def test_a_marker_that_only_waits_for_a_slow_step_is_not_its_cause(gpu):
    loop = Loop(gpu)

    def step(number):
        loop.phase("forward", 500 if number % 20 == 19 else 30, 5)
        with loop.profiler.marker("log"):
            gpu.wait()

    assert kinds(loop.run(step)) == [("stalls", "forward")]


def runs_ten_steps_ahead(loop, step_ms):
    def step(number):
        with loop.profiler.marker("forward"):
            loop.gpu.launch(step_ms(number) * MS, MS)
        if number % 10 == 9:
            loop.gpu.wait()

    return loop.run(step, steps=200)


def test_steps_are_as_long_as_on_the_gpu_when_the_host_runs_ahead(gpu):
    report = runs_ten_steps_ahead(Loop(gpu), lambda number: 120 if number == 33 else 50)
    train, text = report["streams"]["train"], str(load("run"))
    assert (train["step"]["p50_s"], train["step"]["device"]["p50_s"]) == (ms(1), ms(50))
    slowest = train["slowest_steps"][0]
    assert (slowest["step"], slowest["device_s"], slowest["cause"]) == (33, ms(120), "forward")
    assert train["step_s"] == approx(0.05, rel=0.05)
    assert (
        f"step time {duration(train['step_s'])} on the GPU" in text
        and first_row(text, ["slowest", "step"])[0] == "33"
    )
    assert kinds(report) == []


@pytest.mark.parametrize(("later_ms", "traces"), [(200, 1), (50, 0)])
def test_a_slowdown_on_the_gpu_is_traced(gpu, later_ms, traces):
    loop = Loop(gpu, trace_on_slowdown=2.0)
    report = runs_ten_steps_ahead(loop, lambda number: 50 if number < 100 else later_ms)
    assert ["4.0 times the usual" in trace["reason"] for trace in report["traces"]] == [True] * traces


def test_time_between_steps_is_counted_once(gpu):
    profiler = Loop(gpu).profiler
    with profiler:
        for _ in range(3):
            for _ in profiler.iterate(range(5)):
                gpu.launch(0.1)
            gpu.wait()
            gpu.sleep(2)
    train = load("run").to_dict()["streams"]["train"]
    assert train["phases"]["other"]["device"]["total_s"] == approx(train["wall_s"], abs=0.05)
    assert train["wall_s"] == approx(7.5, abs=0.05)


def test_auto_schedule_traces_two_steps_on_a_gpu(gpu):
    loop = Loop(gpu, is_traced=True, schedule=auto_schedule(1e-9))
    report = loop.run(lambda _: loop.forward_and_backward() or gpu.wait(), steps=14)
    assert [trace["steps"] for trace in report["traces"]] == [[9, 10]]
