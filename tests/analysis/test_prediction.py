"""The step time to expect once a finding is fixed."""

import re

from pytest import approx

from benchmarks.simulated import CALLBACKS

from .support import add, findings_of, together


def test_each_finding_predicts_the_step_with_it_alone_fixed():
    data, callback = findings_of(together(add("data", 0.03), add(CALLBACKS[0], 0.02)))
    assert data["expected_step_s"] == approx(0.069, rel=0.02)
    assert callback["expected_step_s"] == approx(0.080, rel=0.02)
    assert re.search(
        r"expect a mean step of (79|80)\.\d ms, which is 20% less than the present (99\.\d|100) ms\.$",
        callback["advice"],
    )


def test_rare_costs_are_spread_over_the_steps():
    (stalls,) = findings_of(add("other", 0.4, steps=slice(10, None, 20)))
    assert stalls["expected_step_s"] == approx(0.05, rel=0.02)


def test_a_finding_without_a_cost_predicts_nothing():
    (growth,) = findings_of(add("rss_gb", [step / 100 for step in range(200)]))
    assert growth["expected_step_s"] is None and "expect" not in growth["advice"]


def test_a_slow_start_does_not_count_once_the_stalls_are_gone():
    start_up, stalls = add("forward", 0.4, steps=slice(3)), add("other", 4, steps=slice(9, None, 10))
    (found,) = findings_of(together(start_up, stalls), steps=60)
    assert found["expected_step_s"] == approx(0.05, rel=0.03)
