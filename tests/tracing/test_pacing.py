"""`auto_schedule`: one trace after start-up, and more only within the budget."""

import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from composer_loopprof import Profiler, ProfilerAction, auto_schedule, load
from composer_loopprof.record import clock as timing
from composer_loopprof.record.labels import PHASE
from composer_loopprof.record.timeline import Row, no_time
from composer_loopprof.store.schema import TRACED
from composer_loopprof.tracing.pacing import Pacing
from tests.conftest import Clock
from tests.support import forked
from tests.support.loop import fit, report
from tests.support.traces import traced_steps


def auto(budget=0.01):
    return Profiler(auto_schedule(budget), folder="run")


def test_cycles_are_taken_as_the_budget_allows(clock, warned):
    # A cycle's step costs 40 s more. Two cycles are 1% of 800 steps, and three of 1,200.
    fit(auto(0.02), 700, epochs=3, each=lambda _: clock.advance(10 + 40 * torch.autograd._profiler_enabled()))
    steps = traced_steps("run")
    assert steps == [[9], [1025], [2049]] and not warned


@pytest.mark.parametrize("batches", [1, 2, 3, 9])
def test_short_epochs_get_their_trace(batches, clock):
    fit(auto(1e-9), batches, epochs=20 // batches, each=lambda _: clock.advance(10))
    assert traced_steps("run")[0] == [9]


def test_it_waits_while_steps_are_getting_quicker(clock):
    fit(auto(1e-9), 20, each=lambda number: clock.advance(1000 if number < 6 else 10))
    assert traced_steps("run")[0] == [17]


def test_it_waits_for_compiles(clock):
    compiled = torch.compile(lambda inputs: inputs.cos() + 3, backend="eager")
    fit(auto(1e-9), 20, at={6: lambda: compiled(torch.ones(2))}, each=lambda _: clock.advance(1000))
    assert traced_steps("run")[0] == [17]


def test_a_very_short_job_is_told_why_it_has_no_trace(warned):
    fit(auto(), 5)
    assert len(warned) == 1 and "auto_schedule traces after 8 steps" in warned[0]


def test_a_week_leaves_half_of_the_budget_and_has_few_traces():
    step_ns, cycle_ns, steps = 2 * 10**9, 20 * 10**9, 7 * 24 * 1800
    schedule, pacing, cycles, spent = auto_schedule(), Pacing(lambda: None, print), [], 0
    train = SimpleNamespace(gap=SimpleNamespace(stream=0), steps_before=0, planned_steps=None)
    for step in range(steps):
        train.steps, phases = step, no_time()
        action = pacing.action(schedule, train, on_gpu=True, attaches_cupti=False)
        if action is ProfilerAction.WARMUP:
            cycles.append(step)
        is_traced = action is not ProfilerAction.SKIP
        extra = cycle_ns // 3 * is_traced
        phases[PHASE["forward"].phase], spent = step_ns + extra, spent + extra
        pacing.observe(Row(0, 0, step, TRACED * is_traced, 0, phases, []))
        assert len(cycles) < 2 or spent <= 0.005 * (step * step_ns + spent)
    assert cycles == [8, *(2**power for power in range(12, 19))]


def rank_whose_tracing_may_be_slow():
    timing.now = clock = Clock()
    with Profiler(auto_schedule(0.2), folder="run") as profiler:
        for _ in profiler.iterate(range(260)):
            seconds = torch.tensor(10 + 60 * (dist.get_rank() == 1 and torch.autograd._profiler_enabled()))
            dist.all_reduce(seconds, dist.ReduceOp.MAX)  # each waits for the slowest
            clock.advance(int(seconds))


def test_ranks_trace_the_same_steps_when_only_one_pays():
    forked.run(rank_whose_tracing_may_be_slow, world_size=2)
    by_rank = [[trace["steps"] for trace in report()["traces"] if trace["rank"] == rank] for rank in (0, 1)]
    assert by_rank == [[[9], [129], [257]]] * 2


@pytest.mark.parametrize(("block", "budget"), [("auto", 0.01), ({"budget": 0.05}, 0.05)])
def test_in_yaml(block, budget):
    assert Profiler.from_config({"schedule": block}).schedule == auto_schedule(budget)


@pytest.mark.parametrize("budget", [0, 1, "1%", float("nan")])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="budget must be a share"):
        auto_schedule(budget)


def test_the_stated_cost_has_the_wait_at_the_end(clock):
    class Slow:
        process_duration_event = process_counter_event = lambda *args, **kwargs: None

        def process_chrome_json_trace_file(self, path):
            while profiler._recorder.recording:
                time.sleep(0.01)
            time.sleep(0.05)
            clock.advance(100)

    profiler = Profiler(trace_handlers=Slow(), folder="run")
    fit(profiler, 10)
    cost = load("run").to_dict()["overhead"]
    assert 100 <= cost["start_and_end_s"] <= cost["total_s"] < 150 and cost["share"] <= 1


def act_in_a_loop(profiler, steps, calls, spend, microbatches=1):
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(8)), torch.nn.Linear(1, 1))
    profiler.attach(model)
    for _ in profiler.iterate(range(steps)):
        for _ in range(microbatches):
            sum(model(torch.ones(1)) for _ in range(calls // microbatches)).backward()
        spend()


def test_a_step_of_many_model_calls_waits_until_the_budget_covers_its_trace(clock, warned):
    # A trace of 1,000 calls is expected to take 0.3 s, which is half a percent of 24 steps.
    act_in_a_loop(auto(), 35, 100, lambda: clock.advance(2.5))
    assert traced_steps("run") == [[33]] and not warned


def test_a_run_that_is_too_short_for_that_says_so(warned):
    act_in_a_loop(auto(1e-9), 11, 100, lambda: None)
    assert traced_steps("run") == [] and not warned
    assert any("calls the model so often" in line for line in report()["not_checked"])


def test_microbatches_are_not_such_calls():
    act_in_a_loop(auto(1e-9), 11, 100, lambda: None, microbatches=20)
    assert traced_steps("run") == [[9]]
