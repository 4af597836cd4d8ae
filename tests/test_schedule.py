from types import SimpleNamespace

import pytest

from composer_loopprof import Profiler, ProfilerAction, cyclic_schedule

LETTERS = dict(zip(ProfilerAction, ".waS", strict=True))


def actions(schedule, batches, length=None):
    states = (
        SimpleNamespace(timestamp=SimpleNamespace(batch_in_epoch=batch), dataloader_len=length)
        for batch in range(batches)
    )
    return "".join(LETTERS[schedule(state)] for state in states)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "waaaS..."),
        ({"skip_first": 2, "wait": 1, "active": 2, "repeat": 2}, "...waS.waS..."),
        ({"warmup": 0, "active": 1, "repeat": 0}, "SSSS"),
        ({"wait": 1, "active": 2, "repeat": 0}, ".waS.waS.wa"),
    ],
)
def test_cycles(arguments, expected):
    assert actions(cyclic_schedule(**arguments), len(expected)) == expected


def test_only_an_active_batch_that_ends_the_epoch_saves():
    schedule = cyclic_schedule(wait=1, active=3, repeat=0)
    assert actions(schedule, 8, length=8) == ".waaS.wS"
    assert actions(schedule, 7, length=7) == ".waaS.w"


@pytest.mark.parametrize("name", ["skip_first", "wait", "warmup", "active", "repeat"])
@pytest.mark.parametrize("value", [-1, 1.5, "2", None, True])
def test_a_bad_number_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        cyclic_schedule(**{name: value})


def test_a_cycle_needs_an_active_batch():
    with pytest.raises(ValueError, match=r"^active "):
        cyclic_schedule(active=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"schedule": cyclic_schedule},
        {"schedule": 3},
        {"trace_handlers": [object()]},
        {"folder": ""},
        {"folder": "{run_nam}"},
        {"folder": "nowhere://bucket"},
        {"ranks": [-1]},
        {"trace_streams": [1]},
        {"torch_prof_filename": "{batch"},
        {"torch_prof_folder": "s3://bucket"},
        {"torch_prof_memory_filename": "memory.html", "torch_prof_profile_memory": False},
        {"torch_prof_num_traces_to_keep": "3"},
        {"sys_prof_stats_thread_interval_seconds": 0},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_bad_arguments_fail_at_construction(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} "):
        Profiler(**arguments)
