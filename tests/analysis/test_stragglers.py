import numpy as np
import pytest

from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.store.names import RECORDS
from composer_loopprof.summary import analyse

from .support import add, busy_machine, findings_of, named, tiny, together


@pytest.mark.parametrize(("ranks", "late"), [(2, 0), (2, 1), (4, 0), (4, 2)])
@pytest.mark.parametrize(
    ("name", "phase", "waits_in"),
    [
        ("data", "data", "backward"),
        ("data", "data", "forward"),
        ("data", "data", "other"),
        ("data", "data", "Callback1"),
        ("forward", "forward", "backward"),
        ("Callback0", "callbacks", "other"),
        ("other", "other", "forward"),
    ],
)
def test_the_late_rank_is_named_wherever_the_others_wait(ranks, late, name, phase, waits_in):
    plant = add(name, 0.03, ranks=late)
    if waits_in == "Callback1":
        plant, waits_in = together(plant, add(waits_in, 0.03, ranks=np.arange(ranks) != late)), "backward"
    (finding,) = findings_of(plant, steps=60, ranks=ranks, waits_in=waits_in)
    assert (finding["kind"], finding["rank"], finding["subject"]) == ("straggler", late, phase)
    assert finding["seconds"] == pytest.approx(1.8, rel=0.05)


@pytest.mark.parametrize("shown", [0, 3])
def test_a_ranks_stalls_replace_their_echo(shown):
    (finding,) = findings_of(add("Callback0", 0.3, slice(10, None, 20), 3), ranks=4, rank=shown)
    assert (finding["rank"], finding["subject"]) == (3, "callbacks")
    assert finding["seconds"] == pytest.approx(3, rel=0.05)


def test_a_rank_that_becomes_slow_in_mid_run_is_named():
    (finding,) = findings_of(add("data", 0.02, slice(300, None), 5), steps=600, ranks=16)
    assert (finding["kind"], finding["rank"], finding["subject"]) == ("straggler", 5, "data")
    assert finding["seconds"] == pytest.approx(6, rel=0.1)


def test_what_all_ranks_suffer_stays_a_finding():
    found = findings_of(together(add("data", 0.05), add("data", 0.03, ranks=0)), ranks=4)
    assert named(found) == [("input_bound", "data"), ("straggler", "data")]


def test_a_slow_node_is_one_finding():
    node = slice(8, 12)
    plant = together(add("forward", 0.02, ranks=node), add("data", 0.01, ranks=node))
    (finding,) = findings_of(plant, steps=60, ranks=16, ranks_per_node=4)
    assert finding["subject"] == "forward" and finding["rank"] in range(8, 12)
    assert "node node002 (ranks 8-11)" in finding["evidence"]


def test_one_slow_rank_is_not_its_node():
    (finding,) = findings_of(add("forward", 0.02, ranks=9), steps=60, ranks=16, ranks_per_node=4)
    assert "wait for rank 9 (on node002)" in finding["evidence"]


@pytest.mark.parametrize("ranks", [2, 4, 16])
def test_lateness_that_moves_blames_no_rank(ranks):
    late = np.random.default_rng(0).integers(ranks, size=100)
    (finding,) = findings_of(add("data", 0.1, np.arange(100), late), steps=100, ranks=ranks)
    assert (finding["kind"], finding["rank"], finding["subject"]) == ("straggler", None, "data")
    assert "moves between ranks" in finding["evidence"]
    assert finding["seconds"] == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("size", [tiny, together()])
@pytest.mark.parametrize("ranks", [2, 4])
def test_equal_ranks_on_a_busy_machine_give_no_finding(size, ranks):
    for seed in range(10):
        folder = write_run(f"run{seed}", ranks, 40, together(size, busy_machine(seed)))
        assert load(folder).to_dict()["findings"] == []


def test_waiting_for_a_rank_that_saves_traces_is_no_stall():
    assert findings_of(add("profiler", 1, slice(10, None, 20), 1), ranks=2) == []


def test_lateness_by_rank_and_step_is_absent_where_a_rank_died(tmp_path):
    write_run(tmp_path, 3, 100, add("data", 0.05, ranks=1))
    record = tmp_path / RECORDS / "rank00002-simulated.record"
    record.write_bytes(record.read_bytes()[: record.stat().st_size // 2])
    summary = load(tmp_path)
    heat = analyse(str(tmp_path), None, None).ranks["train"]
    assert heat.ranks == [0, 1, 2] and list(heat.steps) == list(range(100))
    assert heat.lateness[1] == pytest.approx(0.05, abs=0.004) and heat.lateness[0].max() < 0.004
    assert np.isnan(heat.lateness[2, -1]) and not np.isnan(heat.lateness[2, 0])
    assert [finding["rank"] for finding in summary.to_dict()["findings"]] == [1]


def test_of_a_huge_run_the_last_steps_are_compared(monkeypatch):
    monkeypatch.setattr("composer_loopprof.analysis.ranks.MOST_CELLS", 240)
    (finding,) = findings_of(add("data", 0.05, ranks=1), ranks=2)
    assert finding["rank"] == 1 and "Steps before 80 were not compared" in finding["evidence"]


def test_a_terminal_sees_progress_over_the_ranks(loopprof, monkeypatch):
    write_run("run", 4, 20)
    assert loopprof("report", "run")[2] == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = loopprof("report", "run")
    assert status == 0 and "Reading ranks" in err and "Reading ranks" not in out


def test_ranks_that_wait_for_a_broadcast_are_not_late():
    # Only the root and its neighbour wait there; the others wait in backward.
    found = findings_of(together(add("data", 0.03, ranks=1), add("forward", 0.03, ranks=[0, 3])), ranks=4)
    assert [(finding["rank"], finding["subject"]) for finding in found] == [(1, "data")]


def test_one_rank_alone_says_that_it_may_be_waiting(tmp_path):
    write_run(tmp_path, 2, 200, add("data", 0.3, slice(10, None, 20), 1))
    (tmp_path / RECORDS / "rank00001-simulated.record").unlink()
    text = " ".join(str(load(tmp_path)).split())
    assert "only 1 rank read" in text and "may only be waiting for another" in text
