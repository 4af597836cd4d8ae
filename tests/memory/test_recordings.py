"""Jobs on a real H100 that were limited to 16 GiB, with the batches that fitted there."""

import json
import re
import tarfile

import pytest
from pytest import approx

from composer_loopprof import load
from composer_loopprof.memory.batches import largest_batch
from composer_loopprof.summary import analyse

# Each job's phase at the peak, its largest part, and what would free much.
HEALTHY = {
    "logits": ("backward", "activations", set()),
    "activations": ("backward", "activations", {"checkpointing"}),
    "recomputed": ("backward", "optimizer", set()),
    "optimizer_state": ("optimizer", "optimizer", {"fused optimizer"}),
}
# Each failure's subject, and the line to blame.
FAILED = {
    "oom_batch": ("too large", "/job/zoo.py", 114),
    "oom_kept_outputs": ("growing", "/job/zoo.py", 113),
    "oom_fragments": ("fragmented", "/job/memory.py", 60),
}


@pytest.fixture(scope="module")
def root(h100_runs, tmp_path_factory):
    root = tmp_path_factory.mktemp("memory")
    for name in (*HEALTHY, *FAILED):
        with tarfile.open(h100_runs / "memory" / f"{name}.tar.xz") as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                (root / member.name).parent.mkdir(parents=True, exist_ok=True)
                (root / member.name).write_bytes(archive.extractfile(member).read())
    return root


@pytest.mark.parametrize("name", HEALTHY)
def test_the_peak_its_parts_and_the_largest_batch_are_those_of_the_card(root, name):
    truth = json.loads((root / name / "truth.json").read_text())
    analysis = analyse(str(root / name / "run"), None, None, gpu_memory=truth["cap_bytes"])
    memory = analysis.report["memory"]
    parts = memory["parts"]
    assert memory["peak_bytes"] == approx(truth["peak_allocated"], rel=0.001) == sum(parts.values())
    assert parts["parameters"] == approx(truth["parameters"], rel=0.001)
    assert parts["optimizer"] == approx(truth["optimizer_state"], rel=0.001)
    assert memory["batch"] == truth["batch"]
    fits = truth["largest_batch_that_fits"]
    assert 0.9 * fits <= memory["largest_batch"] <= fits
    assert (memory["phase"], max(parts, key=parts.get), set(analysis.memory.savings)) == HEALTHY[name]


def test_the_loss_over_the_logits_holds_most_and_the_limit_is_the_cards(root):
    [trace] = (root / "logits").rglob("*.trace.json")
    for summary in map(load, (root / "logits/run", trace)):
        memory = summary.to_dict()["memory"]
        assert memory["limit_bytes"] == approx(85e9, rel=0.001) and memory["device"] == "cuda:0"
        assert [source["module"] for source in memory["sources"][:2]] == ["", "head"]
        assert "aten::cross_entropy_loss" in str(summary) and "1.98 GB is unused" in str(summary)


def test_a_job_that_keeps_its_outputs_gets_no_larger_batch(root):
    summary = load(root / "oom_kept_outputs/run")
    memory = summary.to_dict()["memory"]
    assert memory["peak_bytes"] == approx(15.61 * 2**30, rel=0.03) and memory["largest_batch"] is None
    assert not any("use a larger batch" in row["advice"] for row in summary.to_dict()["findings"])


def test_a_gain_beyond_the_kernels_time_is_explained(root):
    report = load(root / "oom_kept_outputs/run").to_dict()
    [found] = (row for row in report["findings"] if row["kind"] == "unfused_operators")
    parts_ms = re.search(r"saves (\S+) ms of that.* waits (\S+) ms less", found["evidence"]).groups()
    gain_s = report["streams"]["train"]["step_s"] - found["expected_step_s"]
    assert sum(map(float, parts_ms)) / 1000 == approx(gain_s, rel=0.01)


@pytest.mark.parametrize("limit", [None, 2**34])
@pytest.mark.parametrize("name", FAILED)
def test_a_snapshot_of_a_failure_gets_its_subject_and_its_line(root, name, limit):
    [finding] = analyse(str(root / name / "snapshot.pickle"), None, None, gpu_memory=limit).report["findings"]
    assert finding["kind"] == "out_of_memory"
    assert (finding["subject"], finding["where"]["file"], finding["where"]["line"]) == FAILED[name]
    if name == "oom_batch" and limit:  # 8 of its 16 samples fitted
        assert 38 <= int(re.search(r"(\d+)% of this one fits", finding["advice"])[1]) <= 50


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_snapshot_has_the_cards_peak_and_no_finding(root, name):
    truth = json.loads((root / name / "truth.json").read_text())
    analysis = analyse(str(root / name / "snapshot.pickle"), None, None)
    memory, parts = analysis.report["memory"], analysis.report["memory"]["parts"]
    assert memory["peak_bytes"] == approx(truth["peak_allocated"], rel=0.03) == sum(parts.values())
    assert (parts["parameters"], parts["optimizer"]) == approx(
        (truth["parameters"], truth["optimizer_state"]), rel=0.02
    )
    assert (memory["reserved_bytes"], memory["phase"]) == (truth["peak_reserved"], HEALTHY[name][0])
    fits = largest_batch(analysis.memory.allocations, truth["batch"], truth["cap_bytes"], repeats=False)
    assert truth["batch"] < fits <= truth["largest_batch_that_fits"] and not analysis.report["findings"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_snapshot_says_how_many_times_its_batch_fits(root, name, loopprof):
    truth = json.loads((root / name / "truth.json").read_text())
    text = loopprof("report", str(root / name / "snapshot.pickle"), "--gpu-memory", "16GiB")[1]
    fits = truth["batch"] * float(re.search(r"an estimated (\S+) times this one", text)[1])
    assert 0.75 * truth["largest_batch_that_fits"] <= fits < truth["smallest_that_fails"]
    assert "held at the peak by line" in text


def test_older_records_of_failures_say_what_they_can(root):
    first, *others = load(root / "oom_kept_outputs/run").to_dict()["findings"]
    assert (first["kind"], first["subject"]) == ("out_of_memory", "growing") and "likely" in first["evidence"]
    assert not [one for one in others if "larger batch" in one["advice"]]
    assert "stalls" not in [one["kind"] for one in others]  # the step that failed is none
    unseen = load(root / "oom_fragments/run").to_dict()["not_checked"][0]
    assert "held 10.2 GB and had reserved 16.8 GB" in unseen
