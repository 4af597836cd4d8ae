"""What reaches the run record, however the steps fall between its writes."""

import random

import numpy as np
import pytest
from pytest import approx

from composer_loopprof import Profiler, ProfilerAction, load
from composer_loopprof.record.slowest import SLOW_STEPS, SlowestSteps
from composer_loopprof.record.timeline import Row
from composer_loopprof.store.schema import BETWEEN_STEPS, TRACED
from tests.support.core import open_pass, recorded, step


def written(lengths, steps_per_write, flags=lambda position: 0):
    """The positions of the steps whose trees are written."""
    slowest, positions = SlowestSteps(), []
    for first in range(0, len(lengths), steps_per_write):
        batch = range(first, min(first + steps_per_write, len(lengths)))
        for position in batch:
            slowest.offer(Row(0, 0, position, flags(position), 0, [lengths[position]], []), position)
        positions += [tree.row for tree in slowest.trees(batch)]
    return positions


@pytest.mark.parametrize("steps_per_write", [1, 7, 1_000])
def test_each_of_the_slowest_steps_has_one_tree(steps_per_write):
    lengths = random.Random(0).sample([round(1_000 * 1.05**n) for n in range(200)], 200)
    positions = written(lengths, steps_per_write)
    assert len(positions) == len(set(positions))
    assert set(np.argsort(lengths)[-SLOW_STEPS:]) <= set(positions)


def test_a_steady_slowdown_writes_few_trees():
    assert len(written(range(10_000, 12_000), steps_per_write=1)) < 150


def test_traced_steps_and_gaps_crowd_out_no_other_step():
    flags = [0] * 20 + [TRACED] * 20 + [BETWEEN_STEPS] * 20
    positions = written(range(1, 61), 60, flags.__getitem__)
    assert sorted(positions) == [*range(10, 20), *range(30, 40)]


def test_a_tree_waits_for_its_row():
    slowest = SlowestSteps()
    slowest.offer(Row(0, 0, 0, 0, 0, [5], []), 0)
    assert not list(slowest.trees(range(0)))
    assert [tree.row for tree in slowest.trees(range(1))] == [0]


@pytest.mark.parametrize("calls", [3, 300])
def test_every_call_of_a_step_is_counted(calls, clock):
    profiler = Profiler(lambda _: ProfilerAction.SKIP)
    with recorded(profiler) as recording:
        stream = open_pass(recording)
        for number in range(40, 44):
            with step(recording, stream, number):
                for _ in range(calls):
                    with profiler.marker("work"):
                        clock.advance(20 if number == 42 else 10)

    train = load("run").to_dict()["streams"]["train"]
    (work,) = train["markers"]
    assert (work["count"], work["total_s"]) == (4 * calls, approx(50 * calls, rel=0.01))
    assert train["slowest_steps"][0]["step"] == 42
