"""Each trace holds exactly the steps that the schedule calls active."""

import random

import pytest
import torch

from composer_loopprof import Profiler, ProfilerAction, cyclic_schedule
from tests.support.loop import fit, report
from tests.support.traces import assert_nested, names, read_json, steps_in, trace_paths, traced_steps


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


def assert_traced(numbers, length, total):
    expected, results = expected_cycles(*numbers, length, total), report()
    assert traced_steps("run") == expected
    assert [(trace["steps"], trace["partial"]) for trace in results["traces"]] == [
        (cycle, len(cycle) < numbers[3]) for cycle in expected
    ]
    assert results["streams"]["train"]["steps"] == total
    for path in trace_paths("run"):
        assert [n for n in names(path) if n.startswith("batch ")] == [f"batch {n}" for n in steps_in(path)]
        assert_nested(path)


@pytest.mark.parametrize(("numbers", "length", "total", "sized"), CASES, ids=str)
def test_traces_hold_exactly_the_active_steps(numbers, length, total, sized):
    with Profiler(cyclic_schedule(*numbers), folder="run") as profiler:
        for first in range(0, total, length):
            epoch = range(first, min(first + length, total))
            for number in profiler.iterate(epoch if sized else iter(epoch)):
                with torch.profiler.record_function(f"batch {number}"):  # torch's own record of what it saw
                    pass
    assert_traced(numbers, length, total)


@pytest.mark.parametrize("schedule", [cyclic_schedule, torch.profiler.schedule])
def test_the_first_wait_can_be_skipped(schedule, warned):
    shape = {"skip_first": 1, "wait": 10, "warmup": 1, "active": 2, "repeat": 2}
    fit(Profiler(schedule(**shape, skip_first_wait=1), folder="run"), 30)
    assert traced_steps("run") == [[2, 3], [15, 16]] and not warned


def test_torchs_schedule_counts_across_epochs():
    fit(Profiler(torch.profiler.schedule(wait=6, warmup=1, active=2, repeat=1), folder="run"), 5, epochs=3)
    assert traced_steps("run") == [[7, 8]]


def test_an_evaluation_after_the_block_gives_no_warning(warned):
    profiler = fit(Profiler(cyclic_schedule(), folder="run"))
    list(profiler.iterate(range(3), stream="val"))
    assert traced_steps("run") == [[1, 2, 3, 4]] and not warned


def test_any_function_is_a_schedule_and_is_asked_once_a_step():
    plan = ["active", "active", "warmup", "active", "skip", "active_and_save", "warmup", "skip"]
    asked = []

    def schedule(state):
        asked.append(state.timestamp.batch)
        return ProfilerAction(plan[asked[-1]])

    fit(Profiler(schedule, folder="run"), len(plan))
    assert asked == list(range(len(plan)))
    assert [(t["steps"], t["partial"]) for t in report()["traces"]] == [
        ([0, 1], True),
        ([3], True),
        ([5], False),
    ]


def test_a_schedule_that_never_becomes_active_says_why(warned):
    fit(Profiler(cyclic_schedule(skip_first=10), folder="run"), 4)
    [warning] = warned
    assert "first 11 of each epoch" in warning and "4 batches" in warning
    assert not trace_paths("run")


def test_a_misspelt_stream_says_why(warned):
    fit(Profiler(trace_streams=["trian"]))
    assert "trace_streams names trian, and this call ran train" in warned[0]


def test_ranks_that_the_job_lacks_say_why(warned):
    fit(Profiler(ranks=[1]))
    assert warned == ["loopprof: no rank traces: this job has none of the ranks 1."]


def test_markers_only():
    fit(Profiler(cyclic_schedule(), torch_prof=False, folder="run"))
    [path] = trace_paths("run")
    assert steps_in(path) == [1, 2, 3, 4] and names(path, "phase").count("forward") == 4
    assert not any(name.startswith("aten::") for name in names(path))
    assert_nested(path)


@pytest.mark.parametrize("with_stack", [False, True])
def test_a_trace_has_its_memory_events_with_and_without_torchs_cheaper_stop(with_stack):
    profiler = Profiler(cyclic_schedule(active=1), folder="run", torch_prof_with_stack=with_stack)
    with profiler:
        for _ in profiler.iterate(range(3)):
            torch.ones(1234, dtype=torch.uint8)
    [path] = trace_paths("run")
    sizes = [
        event["args"]["Bytes"] for event in read_json(path)["traceEvents"] if event["name"] == "[memory]"
    ]
    assert {1234, -1234} <= set(sizes) and "aten::ones" in names(path)
