"""Runs whose steps differ in their work, and what else two reports differ in."""

import pytest
import torch

from composer_loopprof import Profiler, compare, load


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
