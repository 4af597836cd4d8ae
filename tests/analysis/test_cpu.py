"""A lack of CPU, and the workers' memory, from simulated counters."""

import pytest

from benchmarks.simulated import CALLBACKS, write_run
from composer_loopprof.store.schema import Event

from .support import add, add_counters, named

TWO_WORKERS = {"num_workers": 2, "persistent_workers": True}


def report_with(loop, threads=(0, 0), workers=(0, 0), busy=0, throttled=0, limits=None, **options):
    """`loop`, `threads` and `workers` are the percent of a core that they get, and that they wait for."""
    limits = {"cores": 4, "node_cores": 4, "quota": None, "threads": 1, **(limits or {})}
    write_run("run", **{"steps": 200, "cores": int(limits["quota"] or limits["cores"]), **options})
    counters = {"cpu/cores/cpu_percent": busy, "cpu/quota/throttled_percent": throttled}
    for name, (running, waiting) in {"loop": loop, "threads": threads, "workers": workers}.items():
        counters |= {f"cpu/{name}/cpu_percent": running, f"cpu/{name}/waiting_percent": waiting}
    return add_counters(counters, events=[Event("cpu_limits", 0, details=limits)])


@pytest.mark.parametrize(
    ("subject", "words", "readings"),
    [
        ("threads", "64 threads", {"loop": (20, 40), "threads": (350, 900), "limits": {"threads": 64}}),
        ("quota", "quota of 1 CPU.", {"loop": (50, 0), "throttled": 200, "limits": {"quota": 1.0}}),
        ("affinity", "1 of the node's 4", {"loop": (50, 50), "workers": (50, 40), "limits": {"cores": 1}}),
        ("other processes", "take 94% of the 4 cores", {"loop": (25, 75), "busy": 400}),
        ("workers", "ask for 11.8 cores", {"loop": (30, 70), "workers": (370, 810), "loader": TWO_WORKERS}),
    ],
)
def test_it_says_why(subject, words, readings):
    (finding,) = report_with(**readings)["findings"]
    assert (finding["kind"], finding["subject"]) == ("cpu_starved", subject) and words in finding["evidence"]


def test_it_predicts_the_step_on_a_free_machine():
    (finding,) = report_with((25, 75), busy=400)["findings"]
    assert finding["expected_step_s"] == pytest.approx(0.05 / 4, rel=0.02)


def test_many_threads_on_as_many_cores_are_healthy():
    assert report_with((98, 2), threads=(290, 10), busy=390, limits={"threads": 4})["findings"] == []


def test_a_short_run_on_a_busy_machine_gets_only_a_doubt():
    short = report_with((60, 40), busy=400)
    assert not short["findings"] and "waited for a core for 40%" in " ".join(short["not_checked"])


def test_a_long_run_on_a_busy_machine_gets_a_finding():
    assert named(report_with((60, 40), busy=400, steps=1300)["findings"]) == [
        ("cpu_starved", "other processes")
    ]


def test_a_busy_machine_does_not_push_the_real_cause_aside():
    found = report_with((25, 75), busy=400, plant=add(CALLBACKS[0], 0.05))["findings"]
    assert [finding["kind"] for finding in found] == ["slow_callback", "cpu_starved"]


def test_starved_workers_count_only_as_far_as_the_loop_waits_for_them():
    assert report_with((99, 1), workers=(20, 100), busy=400, loader=TWO_WORKERS)["findings"] == []


def test_the_loader_is_the_next_bottleneck():
    options = {"plant": add(CALLBACKS[0], 0.05), "loader": TWO_WORKERS}
    (finding,) = report_with((100, 0), workers=(160, 0), **options)["findings"]
    assert finding["expected_step_s"] == pytest.approx(0.08, rel=0.03)
    assert "After that, the loader sets the pace" in finding["advice"]


@pytest.mark.parametrize(
    ("private_gb", "loader", "is_found"),
    [
        (lambda time: 0.1 * time, TWO_WORKERS, True),
        (lambda time: 0.2 * ((time - 0.1) % 2.5), {"num_workers": 2}, True),  # anew in each epoch
        (lambda time: 0.1 if time < 5 else 0.6, TWO_WORKERS, False),
        (3.0, TWO_WORKERS, False),
    ],
)
def test_memory_growth_in_workers(private_gb, loader, is_found):
    write_run("run", 1, 200, loader=loader, steps_per_epoch=50)
    found = add_counters({"memory/workers/private_gb": private_gb})["findings"]
    assert named(found) == [("memory_growth", "worker memory")] * is_found
