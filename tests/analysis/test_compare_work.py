"""Runs whose steps differ in their work, and what else two reports differ in."""

from pathlib import Path

import pytest
import torch

from composer_loopprof import Profiler, compare, load

pytestmark = pytest.mark.usefixtures("on_a_free_machine")


@pytest.fixture
def run(clock):
    def run(folder, batch_size, step_s, tokens=None):
        with Profiler(folder=folder, trace_streams=[], sample_stacks=False, quiet=True) as profiler:
            for _ in profiler.iterate(torch.ones(20, batch_size, 1)):
                profiler.count(tokens=tokens)
                with profiler.marker("forward"):
                    clock.advance(step_s)

    return run


def test_a_doubled_batch_is_judged_by_the_sample(run, loopprof):
    run("a", 8, 80), run("b", 16, 100)
    status, out, _ = loopprof("compare", "a", "b", "--fail-above", 5)
    assert status == 0 and "B is faster, 10 s -> 6.25 s a sample" in out and "judged by the sample" in out
    train = compare("a", "b").to_dict()["streams"]["train"]
    assert train["work"] == {"unit": "sample", "a": 8, "b": 16}
    assert (train["change"], train["by_work"]["change"]) == pytest.approx((0.25, -0.375), abs=0.01)
    assert compare("b", "a", fail_above=50).to_dict()["failed"] == ["train"]


def test_tokens_go_before_samples(run):
    run("a", 8, 100, tokens=20_000), run("b", 4, 100, tokens=40_000), run("c", 4, 100, tokens=20_000)
    packed, same = (compare("a", other).to_dict()["streams"]["train"] for other in "bc")
    assert (packed["work"]["unit"], packed["verdict"]) == ("token", "faster")
    assert (same["work"], same["verdict"]) == (None, "same")
    assert "a step has 20,000 tokens in A and 40,000 in B" in " ".join(str(compare("a", "b")).split())


def compare_with_a_slower_head():
    a, b = load("a"), load("b")
    for summary, seconds in ((a, 10), (b, 60)):
        summary.to_dict()["streams"]["train"]["modules"] = [
            {"name": name, "type": "Linear", "forward_s": time, "backward_s": 5, "flops": None}
            for name, time in (("body", 30), ("<b>head", seconds))
        ]
    return compare(a, b)


def test_a_module_that_was_slower_only_in_traced_steps_is_not_listed(run):
    run("a", 8, 100), run("b", 8, 100)
    assert compare_with_a_slower_head().to_dict()["streams"]["train"]["modules"] == []


def test_the_modules_that_changed(run):
    run("a", 8, 100), run("b", 8, 150)
    comparison = compare_with_a_slower_head()
    (row,) = comparison.to_dict()["streams"]["train"]["modules"]
    assert (row["name"], row["a_s"], row["b_s"]) == ("<b>head", 15, 65)
    assert "<b>head" in str(comparison) and "&lt;b&gt;head" in comparison.to_html()


def modules_listed(*sides):
    """Each side has the seconds of the MLP in each of its blocks."""
    summaries = load("a"), load("b")
    for summary, mlps in zip(summaries, sides, strict=True):
        rows = [("", "Net", sum(mlps) + 50), ("blocks", "ModuleList", sum(mlps) + 40), ("head", "Linear", 10)]
        for at, seconds in enumerate(mlps):
            rows += [(f"blocks.{at}", "Block", seconds + 10), (f"blocks.{at}.mlp", "MLP", seconds)]
        summary.to_dict()["streams"]["train"]["modules"] = [
            {"name": name, "type": kind, "forward_s": seconds, "backward_s": 0, "flops": None}
            for name, kind, seconds in rows
        ]
    return [
        (row["name"], row["change_s"]) for row in compare(*summaries).to_dict()["streams"]["train"]["modules"]
    ]


def test_like_layers_are_one_row_and_their_parents_none(run):
    run("a", 8, 100), run("b", 8, 150)
    assert modules_listed([10] * 4, [22] * 4) == [("blocks.*.mlp", 48)]
    assert modules_listed([10] * 4, [10, 10, 60, 10]) == [("blocks.2.mlp", 50)]


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        ("", (2, 3)),
        ("--run-a 1", (1, 3)),
        ("--run-b 2", (1, 2)),
        ("--run-a 3 --run-b 1", (3, 1)),
        ("run --run-a 1", (1, 3)),
    ],
)
def test_runs_are_chosen_by_number(run, loopprof, flags, runs):
    for number in (1, 2, 3):
        run("run", 8, 100 * number)
    status, out, _ = loopprof("compare", "run", *flags.split())
    assert status == 0 and f"{100 * runs[0]} s -> {100 * runs[1]} s a step" in out


def test_a_choice_that_cannot_be_made_says_why(run, loopprof):
    run("run", 8, 100), run("run", 8, 100)
    for flag, cause in (
        ("--run-a=2", "both run 2"),
        ("--run-b=1", "choose A with --run-a"),
        ("--run-a=0", "has no run 0"),
        ("--run-b=9", "has no run 9"),
    ):
        status, _, err = loopprof("compare", "run", flag)
        assert status == 2 and cause in err


def test_an_empty_newest_record_fails_the_gate(run, loopprof):
    run("run", 8, 100), run("run", 8, 100)
    Path("run/loopprof/rank00000-newest.record").touch()
    status, out, err = loopprof("compare", "run", "--fail-above", 50)
    assert status == 1 and "Failed: B is damaged" in out and "rank00000-newest.record" in err
