"""The lines that findings name, in jobs with planted samples."""

import functools
import gc
import json
import operator

import pytest
import torch
from torch.utils.data import DataLoader

from composer_loopprof import Profiler, load

from . import jobs
from .jobs import Rows, compute, line, train, wait
from .planted import Slow, pause, with_a_worker

BATCHES = [torch.ones(4)] * 30
pytestmark = pytest.mark.usefixtures("planted")


def of_kind(report, kind):
    return [finding for finding in report["findings"] if finding["kind"] == kind]


def where(name):
    return {"file": jobs.__file__, "line": line(name), "function": name}


def test_two_slow_lines_share_no_second_and_get_their_own_cures(profiler):
    report = train(profiler, BATCHES, lambda step: (compute(0.02), wait(0.02)))
    found = {finding["subject"]: finding for finding in of_kind(report, "slow_code")}
    assert [found[name]["where"] for name in ("compute", "wait")] == [where("compute"), where("wait")]
    assert "computes in numpy.sort" in found["compute"]["evidence"]
    assert "waits in time.sleep" in found["wait"]["evidence"] and "thread" in found["wait"]["advice"]
    assert [one["seconds"] for one in found.values()] == pytest.approx([0.6, 0.6], rel=0.04)


class Logging(torch.nn.Linear):
    def forward(self, inputs):
        json.dumps(Slow(0.02), default=operator.index)  # line: dumps
        return super().forward(inputs)


def test_slow_code_inside_the_model_is_found(profiler):
    [found] = of_kind(train(profiler, BATCHES, model=Logging(4, 1)), "slow_code")
    assert found["where"] == {"file": __file__, "line": line("dumps", __file__), "function": "forward"}
    assert "phase forward" in found["evidence"] and "json.dumps" in found["evidence"]


class Arithmetic(torch.nn.Linear):
    def forward(self, inputs):
        return torch.sum(super().forward(inputs), Slow(0.02))


@pytest.mark.parametrize("is_attached", [True, False])
def test_the_models_arithmetic_is_no_finding(profiler, is_attached):
    model = Arithmetic(4, 4)
    if is_attached:
        profiler.attach(model)
    for batch in profiler.iterate(BATCHES):
        model(batch).sum().backward()
    report = profiler.summary().to_dict()
    assert report["streams"]["train"]["hot_lines"] and not of_kind(report, "slow_code")


def test_work_between_epochs_is_found_with_its_marker(profiler):
    report = train(profiler, BATCHES, epochs=3, between=profiler.marker("plots")(lambda: wait(0.3)))
    [found] = of_kind(report, "slow_code")
    assert (found["subject"], found["where"]) == ("plots", where("wait")) and "between steps" in found[
        "evidence"
    ]


def test_growing_pauses_are_counted_from_their_level_without_the_first_ones_warm_up(planted):
    profiler = Profiler(folder="run", trace_streams=[], sample_stacks=False)
    pauses = iter([30, *range(20, 130, 10)])  # the first would take 10
    report = train(profiler, BATCHES, epochs=12, between=lambda: planted.advance(next(pauses)))
    [found] = of_kind(report, "slowdown")
    assert found["seconds"] == pytest.approx(sum(range(10, 120, 10)), rel=0.02)


@pytest.mark.parametrize("is_sampled", [True, False])
def test_time_that_no_sample_saw_names_its_marker_and_no_line(planted, is_sampled):
    profiler = Profiler(folder="run", trace_streams=[], sample_stacks=is_sampled)

    def body(step):
        wait(0.01)
        with profiler.marker("upload"):
            planted.advance(10)

    [found] = train(profiler, BATCHES, body)["findings"]
    assert (found["kind"], found["subject"], found["where"]) == ("slow_code", "upload", None)
    assert found["seconds"] == pytest.approx(300, abs=0.5)


@pytest.mark.parametrize(("work", "says"), [(compute, "computes"), (wait, "waits")])
def test_input_bound_names_the_workers_line(profiler, monkeypatch, work, says):
    [found] = of_kind(train(profiler, with_a_worker(BATCHES, work, 0.03, 0.03, monkeypatch)), "input_bound")
    assert found["where"] == where(work.__name__)
    assert "in the loader's workers" in found["evidence"] and f"which {says} in" in found["evidence"]


def test_a_stall_names_the_line_that_its_steps_have_more_of(profiler):
    report = train(profiler, BATCHES * 2, lambda step: (compute(0.01), step % 20 == 10 and wait(0.5)))
    assert [finding["where"] for finding in of_kind(report, "stalls")] == [where("wait")]


def test_a_slowdown_names_the_line_that_grows(profiler):
    report = train(profiler, BATCHES * 2, lambda step: (compute(0.01), wait(0.001 * step)))
    assert [finding["where"] for finding in of_kind(report, "slowdown")] == [where("wait")]


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_call_of_the_garbage_collector_is_one_finding_with_its_line(profiler, request, has_callback):
    def collect(step):
        gc.collect(0)  # line: collect

    # The samples may land in a library's callback, as JAX and Hypothesis have one.
    callback = functools.singledispatch(pause) if has_callback else pause
    gc.disable()
    gc.callbacks.append(callback)
    request.addfinalizer(lambda: (gc.callbacks.remove(callback), gc.enable()))
    report = train(profiler, BATCHES[:8], collect)
    assert of_kind(report, "gc_pauses")[0]["where"]["line"] == line("collect", __file__)
    assert not of_kind(report, "slow_code")


def test_a_straggler_has_the_line_that_the_other_rank_lacks(planted, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    for rank in (0, 1):  # in turn, as only their durations are compared
        monkeypatch.setenv("RANK", str(rank))
        profiler = Profiler(folder="run", trace_streams=[], quiet=True)
        for _ in profiler.iterate(DataLoader(Rows(wait, 0.04 * rank, 30))):
            compute(0.005)
            planted.advance(0.04 * (1 - rank))  # stands for the collective
    [found] = of_kind(load("run").to_dict(), "straggler")
    assert (found["rank"], found["where"]) == (1, where("wait"))
