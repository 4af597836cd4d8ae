"""A finding is gone or new only if the other run could have shown it, and does not."""

import pytest

from benchmarks.simulated import write_run
from composer_loopprof import Profiler, compare

from .support import add


def sorted_into(a, b):
    findings = compare(a, b).to_dict()["findings"]
    return {key: [row["kind"] for row in rows] for key, rows in findings.items() if rows}


def grows(times):
    times["optimizer"] += [0.0005 * step for step in range(times["optimizer"].shape[1])]


@pytest.mark.parametrize(
    ("kind", "plant", "too_few", "enough"),
    [
        ("input_bound", add("data", 0.03), 3, 20),
        ("stalls", add("other", 1, slice(39, None, 40)), 35, 130),
        ("slow_checkpoint", add("checkpoint", 1, slice(49, None, 50)), 45, 160),
        ("slowdown", grows, 30, 200),
    ],
)
def test_a_short_run_has_not_checked_it(kind, plant, too_few, enough):
    write_run("slow", steps=200, plant=plant)
    write_run("short", steps=too_few), write_run("long", steps=enough)
    assert sorted_into("slow", "short") == sorted_into("short", "slow") == {"not_checked": [kind]}
    assert (sorted_into("slow", "long"), sorted_into("long", "slow")) == ({"gone": [kind]}, {"new": [kind]})
    text = " ".join(str(compare("slow", "short")).split())
    assert "not checked in B" in text and f"B has {too_few} steps" in text and "predicted" not in text


def test_one_rank_has_not_checked_a_straggler():
    write_run("a", 2, 60, add("data", 0.03, ranks=1)), write_run("b", 1, 60)
    assert sorted_into("a", "b") == {"not_checked": ["straggler"]}


def test_a_cost_that_stays_is_not_gone_because_the_rest_has_grown():
    write_run("a", steps=60, plant=add("data", 0.02))
    write_run("b", steps=60, plant=lambda times: [add("data", 0.02)(times), add("backward", 0.5)(times)])
    assert sorted_into("a", "b") == sorted_into("b", "a") == {"still": ["input_bound"]}


def test_a_wait_at_each_epochs_start_takes_two_epochs_to_show():
    write_run("a", steps=100, steps_per_epoch=25, plant=add("data", 1, slice(0, None, 25)))
    write_run("one", steps=200), write_run("two", steps=24, steps_per_epoch=12)
    assert sorted_into("a", "one") == {"not_checked": ["epoch_start_stall"]}
    assert sorted_into("a", "two") == {"gone": ["epoch_start_stall"]}


@pytest.mark.usefixtures("on_a_free_machine")
def test_a_slow_evaluation_is_gone_once_it_has_fewer_steps(clock):
    for folder, epochs, evaluated in (("a", 4, 20), ("fewer", 4, 1), ("short", 1, 1)):
        with Profiler(folder=folder, trace_streams=[], sample_stacks=False, quiet=True) as profiler:
            for name, steps in [("train", 10), ("eval", evaluated)] * epochs:
                for _ in profiler.iterate(range(steps), stream=name):
                    with profiler.marker("forward"):
                        clock.advance(10)
    assert sorted_into("a", "fewer") == {"gone": ["slow_eval"]}
    assert sorted_into("a", "short") == {"not_checked": ["slow_eval"]}
