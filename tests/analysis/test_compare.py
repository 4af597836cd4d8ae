import json

import pytest

from benchmarks.simulated import write_run

from .support import add, busy_machine, on_a_gpu, together


@pytest.fixture
def compared(loopprof):
    def run(plant, *flags, base=None, **options):
        write_run("a", 1, 200, base, seed=1)
        write_run("b", **{"ranks": 1, "steps": 200, "plant": plant, "seed": 2, **options})
        status, out, _ = loopprof("compare", "a", "b", "--format", "json", *flags)
        return status, json.loads(out)

    return run


@pytest.mark.parametrize(
    "plant", [None, add("forward", 20, [0]), add("data", 2, [77]), add("profiler", 3, slice(0, None, 10))]
)
def test_noise_start_up_accidents_and_the_profiler_are_no_change(compared, plant):
    status, result = compared(plant, "--fail-above", 0)
    train = result["streams"]["train"]
    assert (status, train["verdict"], train["cause"], result["warnings"]) == (0, "same", None, [])


def test_two_runs_on_a_busy_machine_pass(compared):
    assert compared(busy_machine(1), "--fail-above", 0, base=busy_machine(2))[0] == 0


def test_traced_steps_are_left_out(compared):
    assert compared(add("forward", 1, slice(20, 60)), "--fail-above", 0, traced=range(20, 60))[0] == 0


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (add("Callback3", 0.01), "Callback3"),
        (add("Callback3", 0.1, slice(5, None, 10)), "Callback3"),
        (together(add("data", 0.008), add("loss", 0.002)), "data"),
        (add("metrics", 0.01), "metrics"),
    ],
)
def test_a_regression_fails_and_names_its_cause(compared, plant, cause):
    status, result = compared(plant, "--fail-above", 10)
    train = result["streams"]["train"]
    assert (status, result["failed"], train["cause"]) == (1, ["train"], cause)
    assert train["change"] == pytest.approx(0.2, abs=0.01)
    assert sum(row["change_s"] for row in train["phases"].values()) == pytest.approx(train["change_s"])


@pytest.mark.parametrize("flags", [(), ("--fail-above", "25%")])
def test_a_regression_within_the_limit_passes(compared, flags):
    status, result = compared(add("data", 0.01), *flags)
    assert (status, result["streams"]["train"]["verdict"]) == (0, "slower")


def test_a_gain_passes_and_an_absent_phase_is_not_zero(compared):
    status, result = compared(None, "--fail-above", 0, base=add("metrics", 0.02))
    train = result["streams"]["train"]
    assert (status, train["verdict"], train["cause"]) == (0, "faster", "metrics")
    assert train["phases"]["metrics"]["b_s"] is None


def test_on_a_gpu_the_phase_that_waits_is_not_blamed(compared):
    _, result = compared(add("Callback0", 0.02), device=on_a_gpu(callbacks=0.0006, forward=0.035))
    assert result["streams"]["train"]["cause"] == "forward"


def test_differences_between_the_jobs_are_warned_of(compared):
    _, result = compared(None, ranks=2, steps=4, cores=8, loader={"batch_size": 64})
    text = " ".join(result["warnings"])
    assert all(
        fact in text for fact in ("cores): 64 in A, 8 in B", "world size", "batch size", "B has 3 steps")
    )


def test_the_text_says_what_changed(loopprof):
    write_run("a")
    write_run("b", plant=add("Callback3", 0.01))
    status, out, _ = loopprof("compare", "a", "b", "--fail-above", 10)
    assert status == 1
    assert "train: B is slower" in out and "Main cause: Callback3." in out and "Failed: train" in out
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize(
    "arguments",
    [("a", "missing"), ("a", "."), *(("a", "a", f"--fail-above={x}") for x in ("-1", "nan", "x"))],
)
def test_bad_input_is_one_line(loopprof, arguments):
    write_run("a", steps=10)
    status, out, err = loopprof("compare", *arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)


def test_a_longer_run_with_the_same_steps_is_pointed_out(compared):
    _, result = compared(add("Callback0", 5, [50, 150]))
    assert any("As a whole, B takes +10" in warning for warning in result["warnings"])
