"""What ended a call, under each host and in the forms of a plain loop."""

import dataclasses
import sys
from contextlib import suppress

import pytest
from tqdm import tqdm

from composer_loopprof import load


def ending(profiler):
    report = profiler.summary().to_dict()
    error = report["error"]
    return report["state"], error and (error["type"], error["stream"], error["step"], error["phase"])


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str = "it refuses assignments"


def test_a_step_block_passes_on_an_exception_and_names_its_place(profiler):
    with pytest.raises(Frozen), profiler:
        for number in range(5):
            with profiler.step(), profiler.marker("loss"):
                if number == 3:
                    raise Frozen
    assert ending(profiler) == ("failed", ("Frozen", "train", 3, "loss"))


def test_an_error_that_was_caught_is_not_blamed(profiler):
    with pytest.raises(KeyError), profiler:
        for number in profiler.iterate(range(5)):
            with suppress(ValueError), profiler.marker("data"):
                raise ValueError
            with profiler.marker("optimizer"):
                if number == 2:
                    raise KeyError
    assert ending(profiler) == ("failed", ("KeyError", "train", 2, "optimizer"))


@pytest.mark.parametrize("wrap", [iter, enumerate, lambda batches: tqdm(batches, disable=True)])
def test_a_break_finishes_a_loop_and_an_exception_does_not(profiler, wrap):
    for _ in wrap(profiler.iterate(range(5))):
        break
    assert ending(profiler) == ("finished", None)
    with suppress(KeyError):
        for _ in wrap(profiler.iterate(range(5))):
            raise KeyError
    assert ending(profiler) == ("failed", (None, "train", 1, "other"))


@pytest.mark.parametrize(("is_in_loop", "state"), [(True, "failed"), (False, "finished")])
def test_a_clean_exit_fails_only_in_mid_loop(profiler, is_in_loop, state):
    with pytest.raises(SystemExit), profiler:
        for _ in profiler.iterate(range(5)):
            if is_in_loop:
                sys.exit(0)
        sys.exit(0)
    assert ending(profiler)[0] == state


@pytest.mark.parametrize(
    ("loop", "state", "step"),
    [
        ("for number in profiler.iterate(range(5)):\n    1 / (3 - number)", "failed", 3),
        ("for number in range(5):\n    with profiler.step():\n        1 / (3 - number)", "failed", 3),
        ("list(profiler.iterate(range(5)))\n1 / 0", "finished", None),
        ("with profiler.step():\n    pass\n1 / 0", "finished", None),
    ],
)
def test_the_error_that_ends_the_process_is_recorded(warm_python, loop, state, step):
    head = "from composer_loopprof import Profiler\nprofiler = Profiler(folder='run')\n"
    assert warm_python(head + loop).returncode == 1
    report = load("run").to_dict()
    assert (report["state"], report["error"]["type"], report["error"]["step"]) == (
        state,
        "ZeroDivisionError",
        step,
    )
