import json
from pathlib import Path

import pytest

from benchmarks.simulated import write_run
from composer_loopprof import compare
from composer_loopprof.store.schema import Event

from .support import add, add_counters, busy_machine, on_a_gpu, together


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


def test_a_faster_run_is_not_called_longer_as_a_whole(compared):
    _, result = compared(add("Callback0", 5, [50, 150]), base=add("forward", 0.1))
    assert result["streams"]["train"]["verdict"] == "faster" and result["warnings"] == []


@pytest.mark.parametrize(
    ("plant", "share"),
    [
        (add("other", 1, [39, 79]), 0.2),
        (add("Callback1", 1, [30, 80, 130, 180]), 0.4),
        (add("checkpoint", 0.5, [60, 120, 180]), 0.15),
        (add("data", 6, [77]), 0.6),
    ],
)
def test_new_stalls_fail_the_gate_if_they_cost_more_than_its_limit(compared, loopprof, plant, share):
    status, result = compared(plant, "--fail-above", 10)
    assert status == 1 and result["streams"]["train"]["new_stalls"]["share"] == pytest.approx(share, rel=0.05)
    assert "Failed: train has new stalls" in loopprof("compare", "a", "b", "--fail-above", 10)[1]
    assert loopprof("compare", "a", "b", "--fail-above", 110 * share)[0] == 0


@pytest.mark.parametrize("base", [add("other", 1, [41, 90]), add("other", 0.03)])
def test_old_stalls_and_work_that_has_become_rare_pass(compared, base):
    assert compared(add("other", 1, [39, 79]), "--fail-above", 10, base=base)[0] == 0


def test_stalls_that_the_baseline_was_too_short_for_are_said_and_pass(loopprof):
    write_run("a", steps=30), write_run("b", steps=200, plant=add("other", 3, [39, 79]))
    status, out, _ = loopprof("compare", "a", "b", "--fail-above", 10)
    assert status == 0 and "A ends before the first" in out and "not checked in A" in out


def test_more_memory_is_said(compared):
    status, result = compared(add("rss_gb", 0.8), "--fail-above", 10)
    assert (status, result["warnings"]) == (
        0,
        ["B's process holds 2.8 GB of memory, and A's 2 GB. That fails no gate."],
    )


@pytest.mark.parametrize("late", [0, 1, 3])
def test_the_rank_whose_own_work_changed_has_the_cause(late):
    write_run("a", 4, 60, add("data", 0.03, ranks=late)), write_run("b", 4, 60, seed=1)
    for (a, b), verdict, key in (("ab", "faster", "gone"), ("ba", "slower", "new")):
        comparison = compare(a, b)
        train = comparison.to_dict()["streams"]["train"]
        assert (train["verdict"], train["cause"], train["a_rank"], train["b_rank"]) == (
            verdict,
            "data",
            late,
            late,
        )
        assert [row["rank"] for row in comparison.to_dict()["findings"][key]] == [late]
        assert f"All 4 ranks were compared, and the figures are those of rank {late}." in comparison.to_html()


def test_a_change_on_all_ranks_is_not_laid_on_an_old_straggler():
    late = add("data", 0.03, ranks=2)
    write_run("a", 4, 60, late), write_run("b", 4, 60, together(late, add("optimizer", 0.02)), seed=1)
    train = compare("a", "b").to_dict()["streams"]["train"]
    assert (train["cause"], train["b_rank"]) == ("optimizer", 0)


def test_a_rank_that_no_other_waits_for_counts():
    (
        write_run("a", 2, 60),
        write_run("b", 2, 60, seed=1),
        write_run("slow", 2, 60, add("backward", 0.02), seed=1),
    )
    Path("slow/loopprof/rank00001-simulated.record").replace("b/loopprof/rank00001-simulated.record")
    result = compare("a", "b", fail_above=10).to_dict()
    assert (result["failed"], result["streams"]["train"]["b_rank"]) == (["train"], 1)


def run_that_waits(folder, waiting, factor, workers=0, busy=400):
    """Its steps take `factor` times as long as a healthy run's, and wait for a core for that percentage."""
    write_run(folder, steps=200, plant=add("backward", 0.05 * (factor - 1)), cores=4)
    counters = {"loop/cpu": 100 - waiting, "loop/waiting": waiting, "cores/cpu": busy if waiting else 100}
    counters |= {"workers/cpu": workers / 2, "workers/waiting": workers / 2}
    limits = Event("cpu_limits", 0, details={"cores": 4, "node_cores": 4, "quota": None, "threads": 1})
    add_counters({f"cpu/{name}_percent": value for name, value in counters.items()}, folder, [limits])


@pytest.mark.parametrize(
    ("waits", "factor", "verdict", "last_words"),
    [
        ((0, 44), 1.26, "unknown", "Not judged"),
        ((44, 0), 0.7, "unknown", "Not judged"),
        ((44, 0), 1.0, "unknown", "Not judged"),
        ((0, 44), 0.7, "faster", "Passed"),
        ((44, 0), 1.26, "slower", "Failed"),
        ((0, 25), 3.0, "slower", "Failed"),
        ((40, 42), 1.26, "slower", "Failed"),
    ],
)
def test_load_is_said_and_a_change_that_it_could_explain_is_not_judged(
    loopprof, waits, factor, verdict, last_words
):
    run_that_waits("a", waits[0], 1.0), run_that_waits("b", waits[1], factor)
    train = compare("a", "b").to_dict()["streams"]["train"]
    assert train["verdict"] == verdict and (train["cause"] is None) == (verdict == "unknown")
    status, out, _ = loopprof("compare", "a", "b", "--fail-above", 10)
    assert status == (verdict == "slower") and out.splitlines()[-1].startswith(last_words)
    assert f"for {waits[0]}% of the time in A and {waits[1]}% of the time in B" in " ".join(out.split())


def test_a_wait_on_a_free_machine_is_no_load(loopprof):
    run_that_waits("a", 0, 1.0), run_that_waits("b", 20, 1.26, workers=160, busy=165)
    status, out, _ = loopprof("compare", "a", "b", "--fail-above", 10)
    assert status == 1 and "under load" not in out


def test_a_job_that_starves_itself_is_judged():
    run_that_waits("a", 0, 1.0), run_that_waits("b", 50, 1.8, workers=700)
    assert compare("a", "b", fail_above=10).to_dict()["failed"] == ["train"]
