"""A benchmark says "met" only if its whole interval is on the right side."""

import pytest

from benchmarks.measure import UNDECIDED, Estimate, interleaved, show


@pytest.mark.parametrize(("count", "interval"), [(3, (1, 3)), (7, (1, 7)), (11, (3, 9)), (21, (7, 15))])
def test_the_interval_is_that_of_the_sign_test(count, interval):
    estimate = Estimate.of(range(1, count + 1))
    assert (estimate.low, estimate.high) == interval


def test_drift_cancels_within_a_round():
    bare, ours = iter([1, 10, 100]), iter([2, 20, 200])
    rounds = interleaved({"bare": bare.__next__, "ours": ours.__next__}, 3)
    assert rounds.paired(lambda one: one["ours"] / one["bare"]) == Estimate(2, 2, 2)


def test_an_interval_that_spans_the_limit_is_not_met(capsys):
    ratio = Estimate(1.1, 1.0, 1.3)
    assert [ratio.at_most(limit) for limit in (0.9, 1.2, 1.3)] == [False, UNDECIDED, True]
    with pytest.raises(SystemExit, match="True"):
        show([("cycles", f"{ratio:.1f|x}", "1.2x", ratio.at_most(1.2))])
    assert "| cycles | 1.1x (1.0 to 1.3) | 1.2x | undecided |" in capsys.readouterr().out
