"""Counts, seconds and sentences of the report say what happened, and no more."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from benchmarks.simulated import CALLBACKS, COLLECTION, write_run
from composer_loopprof import Profiler, load
from composer_loopprof.store import frames
from composer_loopprof.store.names import RECORDS
from composer_loopprof.store.schema import Chunk

from .support import add, findings_of, named, report_of, together


def test_stalls_of_unequal_length_are_all_counted():
    stalls = add("other", np.array([1.2, 1.0, 0.9, 0.5, 0.2]), [10, 20, 30, 40, 50])
    (finding,) = findings_of(together(stalls, add("other", 0.06, [7, 13, 36])), steps=55)
    assert "every 10 steps" in finding["evidence"] and "5 stalls" in finding["evidence"]
    assert finding["seconds"] == approx(3.8, rel=0.01)


@pytest.mark.parametrize("steps", [12, 60])
def test_slow_first_steps_are_not_billed_to_the_profiler(steps):
    summary = load(write_run("run", 1, steps, add("forward", 1.5, slice(5)), traced=range(5)))
    assert summary.to_dict()["overhead"]["traced_steps_s"] is None
    assert "is not counted" in " ".join(str(summary).split())


def test_the_cost_of_tracing_is_taken_from_later_cycles():
    traced = [step for step in range(200) if step % 50 < 5]
    slow_anyway = together(add("forward", 1.5, slice(5)), add("data", 0.3, traced))
    report = report_of(together(slow_anyway, add("forward", 0.02, traced)), traced=traced, steps_per_epoch=50)
    assert report["overhead"]["traced_steps_s"] == approx(0.4, rel=0.1)


@pytest.mark.parametrize(("next_step_s", "billed_s"), [(0.1, 0.1), (5.0, 0.3)])
def test_the_step_after_a_cycle_is_billed_to_the_profiler_up_to_the_exports_time(next_step_s, billed_s):
    plant = together(add("profiler", 0.3, 54), add("forward", next_step_s, 55))
    report = report_of(plant, traced=range(50, 55))
    assert report["overhead"]["traced_steps_s"] == approx(billed_s, abs=0.01)


def test_no_more_is_at_stake_than_was_measured():
    plant = together(add("Callback0", 0.03), add("Callback0", 0.6, 25))
    (finding,) = findings_of(plant, steps=28, traced=range(21))
    assert finding["seconds"] == approx(28 * 0.03 + 0.6, rel=0.01)


@pytest.mark.parametrize(
    ("plant", "options", "words"),
    [
        (add("data", 0.02), {}, "the loop waits 21 ms a step"),
        (add("data", 0.2, slice(0, None, 4)), {}, "waits 201 ms for the batch in 49 of 197 usual steps"),
        (add("Callback0", 0.2, slice(0, None, 4)), {}, "takes 200 ms in 49 of 197 usual steps"),
        (
            add("data", 0.5, slice(20, None, 20)),
            {"steps_per_epoch": 20},
            "9 of 10 epochs wait an extra 500 ms",
        ),
        (add("data", 0.5), {"steps_per_epoch": 1, "loader": {"num_workers": 2}}, "for data as they start"),
    ],
)
def test_a_wait_is_described_where_it_happened(plant, options, words):
    (finding,) = findings_of(plant, **options)
    assert words in finding["evidence"]


def test_a_late_ranks_own_finding_leaves_out_its_lateness():
    found = findings_of(together(add("data", 0.05), add("data", 0.03, ranks=0)), ranks=4)
    assert [finding["seconds"] for finding in found] == approx([10.2, 6], rel=0.02)


def test_ranks_that_are_late_in_the_same_steps_share_the_wait():
    found = findings_of(together(add("data", 0.1, ranks=1), add("loss", 0.1, ranks=2)), ranks=5)
    assert {finding["rank"] for finding in found} == {1, 2}
    assert sum(finding["seconds"] for finding in found) == approx(20, rel=0.02)


def test_a_slow_evaluation_leaves_out_its_own_findings(clock):
    def batches():
        for _ in range(10):
            clock.advance(3)
            yield

    with Profiler(folder="run", trace_streams=[]) as profiler:
        for _ in range(2):
            for _ in profiler.iterate(batches(), stream="eval"):
                clock.advance(7)
            for _ in profiler.iterate(range(10)):
                clock.advance(1)
    found = load("run").to_dict()["findings"]
    assert named(found) == [("slow_eval", "eval"), ("input_bound", "data")]
    assert [finding["seconds"] for finding in found] == approx([140, 60], rel=0.02)


@settings(max_examples=150)
@given(st.integers(0, 10**6))
def test_findings_never_claim_a_second_twice(tmp_path_factory, seed):
    random = np.random.default_rng(seed)
    steps, ranks = int(random.integers(4, 80)), int(random.choice([1, 1, 2, 4]))
    numbers, epoch = np.arange(steps), int(random.choice([1, 3, 10, 100]))

    def plant(times):
        for name in random.choice(["data", "forward", "other", "checkpoint", *CALLBACKS[:2]], 4):
            shapes = [
                numbers >= 0,
                numbers % 7 == 5,
                numbers % epoch == 0,
                numbers == steps - 1,
                numbers / steps,
            ]
            seconds = shapes[random.integers(len(shapes))] * random.lognormal(-1, 1.5)
            who = random.integers(ranks) if random.random() < 0.5 else slice(None)
            times[name][who] += seconds
            if random.random() < 0.2:
                times[COLLECTION][who] += seconds

    traced = numbers[numbers % 20 < random.choice([0, 5, 17])]
    folder = write_run(
        tmp_path_factory.mktemp("run"), ranks, steps, plant, steps_per_epoch=epoch, traced=traced
    )
    report = load(folder).to_dict()
    stream, found = report["streams"]["train"], report["findings"]
    assert sum(finding["seconds"] for finding in found) <= stream["wall_s"] * 1.0001
    for finding in found:  # one percentage gives its size
        assert ("% of the run" in finding["evidence"]) != ("% less than" in finding["advice"])
    measured = {row["name"]: row["total_s"] for row in stream["callbacks"]}
    measured.update({name: row["total_s"] for name, row in stream["phases"].items()})
    for subject, seconds in measured.items():
        unmerged = [f for f in found if f["kind"] != "straggler" and "The same" not in f["evidence"]]
        assert sum(f["seconds"] for f in unmerged if f["subject"] == subject) <= seconds * 1.0001


def warn(rank, text):
    frames.append(Path("run", RECORDS, f"rank{rank:05d}-simulated.record"), Chunk(warnings=[text]))


def test_every_ranks_warnings_are_folded_into_the_report():
    write_run("run", 40, 4)
    warn(7, "the schedule failed.")
    for rank in range(40):
        warn(rank, "no space left.")
        if rank % 2:
            warn(rank, f"cannot write rank{rank}.json.")
    everywhere, alike, alone = load("run").to_dict()["warnings"]
    assert (everywhere, alone) == ("no space left. (ranks 0-39)", "the schedule failed. (rank 7)")
    assert alike.startswith("cannot write rank1.json. (rank 1; much the same on ranks 3, 5,")
    assert alike.endswith("33, ... (19 in all))")


def test_warnings_are_shown_when_no_step_was_timed():
    for rank, record in enumerate(sorted(Path(write_run("run", 2, 4), RECORDS).glob("*.record"))):
        header = next(frames.read(record, Chunk))
        record.unlink()
        frames.create(record, header)
        warn(rank, "the host failed.")
    assert "the host failed. (ranks 0-1)" in str(load("run"))


def test_ranks_without_a_record_are_named():
    for record in Path(write_run("run", 4, 10), RECORDS).glob("rank0000[23]*"):
        record.unlink()
    (warning,) = load("run").to_dict()["warnings"]
    assert "no record of ranks 2-3, of 4 ranks" in warning


def test_a_damaged_record_gives_no_all_clear():
    write_run("run", 1, 100)
    assert "The run was checked for" in str(load("run"))
    Path("run", RECORDS, "rank00001-simulated.record").write_bytes(b"not a record" * 9)
    assert "The run was checked for" not in str(load("run")) and "was not checked" in str(load("run"))
