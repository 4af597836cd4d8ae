"""Each trace holds exactly the batches that the schedule calls active."""

import random

import pytest
import torch
from composer import Evaluator

from composer_loopprof import Profiler, ProfilerAction, cyclic_schedule, load
from tests.support.composer_job import At, loader, trainer
from tests.support.traces import assert_nested, names, steps_in, trace_paths, traced_steps


def expected_cycles(skip_first, wait, warmup, active, repeat, length, total):
    cycles = []
    for epoch_start in range(0, total, length):
        epoch = list(range(epoch_start, min(epoch_start + length, total)))[skip_first:]
        for _ in range(repeat or length):
            cycles.append(epoch[wait + warmup :][:active])
            epoch = epoch[wait + warmup + active :]
    return [cycle for cycle in cycles if cycle]


def random_case(seed):
    rng = random.Random(seed)
    numbers = (rng.randint(0, 2), rng.randint(0, 2), rng.randint(0, 2), rng.randint(1, 4), rng.randint(0, 2))
    length = rng.randint(3, 11)
    return numbers, length, rng.choice([2 * length, rng.randint(length, 3 * length)]), seed % 2 == 0


CASES = [((0, 1, 1, 2, 0), 6, 18, True), ((0, 1, 1, 2, 0), 6, 18, False), *map(random_case, range(30))]


@pytest.mark.parametrize(("numbers", "length", "total", "sized"), CASES, ids=str)
def test_traces_hold_exactly_the_active_batches(numbers, length, total, sized):
    def label_the_batch(place):  # torch's own record of which batch it saw
        if place == "forward":
            with torch.profiler.record_function(f"batch {int(job.state.timestamp.batch)}"):
                pass

    profiler = Profiler(cyclic_schedule(*numbers))
    batches = loader(length, sized=sized)
    job = trainer(profiler, on=label_the_batch, train_dataloader=batches, max_duration=f"{total}ba")
    job.fit()

    expected = expected_cycles(*numbers, length, total)
    report = load("run").to_dict()
    assert traced_steps("run") == expected
    assert [(trace["steps"], trace["partial"]) for trace in report["traces"]] == [
        (cycle, len(cycle) < numbers[3]) for cycle in expected
    ]
    assert report["streams"]["train"]["steps"] == total
    for path in trace_paths("run"):
        assert [n for n in names(path) if n.startswith("batch ")] == [f"batch {n}" for n in steps_in(path)]
        assert_nested(path)


def test_any_function_is_a_schedule_and_is_asked_once_a_batch():
    plan = ["active", "active", "warmup", "active", "skip", "active_and_save", "warmup", "skip"]
    asked = []

    def schedule(state):
        asked.append(int(state.timestamp.batch))
        return ProfilerAction(plan[asked[-1]])

    trainer(Profiler(schedule), len(plan)).fit()
    assert asked == list(range(len(plan)))
    assert [(t["steps"], t["partial"]) for t in load("run").to_dict()["traces"]] == [
        ([0, 1], True),
        ([3], True),
        ([5], False),
    ]


def test_a_stop_by_a_callback_saves_a_partial_cycle():
    stop = At("batch_end", lambda state: state.timestamp.batch == 3 and state.stop_training())
    trainer(Profiler(), 10, callbacks=[stop]).fit()
    assert [(t["steps"], t["partial"]) for t in load("run").to_dict()["traces"]] == [([1, 2], True)]


def test_a_schedule_that_never_becomes_active_says_why(warned):
    trainer(Profiler(cyclic_schedule(skip_first=10)), 4).fit()
    [warning] = warned
    assert "first 11 of each epoch" in warning and "4 batches" in warning
    assert not trace_paths("run")


def test_a_misspelt_stream_says_why(warned):
    trainer(Profiler(trace_streams=["trian"])).fit()
    assert "trace_streams names trian, and this call ran train" in warned[0]


def test_ranks_that_the_job_lacks_say_why(warned):
    trainer(Profiler(ranks=[1])).fit()
    assert warned == ["loopprof: no rank traces: this job has none of the ranks 1."]


def test_an_evaluation_inside_a_cycle_stays_out_of_its_steps():
    batches = loader(2, on=lambda _: torch.ones(1).erfinv())
    trainer(Profiler(), eval_dataloader=batches, eval_interval="2ba").fit()
    [path] = trace_paths("run")
    assert steps_in(path) == [1, 2, 3, 4]
    assert "aten::erfinv" not in names(path)
    assert_nested(path)


def test_the_streams_of_the_call_are_traced():
    profiler = Profiler(cyclic_schedule(active=2))
    evaluators = [Evaluator(label=label, dataloader=loader(4), metric_names=[]) for label in ("a", "b")]
    job = trainer(profiler, eval_dataloader=evaluators)
    job.fit()
    job.eval()
    job.predict(loader(4))
    traces = load("run").to_dict()["traces"]
    assert [(t["stream"], t["steps"]) for t in traces] == [
        (s, [1, 2]) for s in ("train", "a", "b", "predict")
    ]


def test_a_named_evaluator_is_traced_inside_fit():
    trainer(Profiler(trace_streams=["eval"]), eval_dataloader=loader(6)).fit()
    assert [trace["stream"] for trace in load("run").to_dict()["traces"]] == ["eval"]


def test_markers_only():
    trainer(Profiler(torch_prof=False)).fit()
    [path] = trace_paths("run")
    assert steps_in(path) == [1, 2, 3, 4] and names(path, "phase").count("forward") == 4
    assert not any(name.startswith("aten::") for name in names(path))
    assert_nested(path)
