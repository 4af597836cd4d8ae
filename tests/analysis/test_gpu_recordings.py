"""Run folders that an earlier release recorded on a real H100, with their measured step times."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from pytest import approx

from benchmarks.casebook.case import MARK
from composer_loopprof import load
from composer_loopprof.analysis.streams import Stream
from composer_loopprof.store.schema import HOST_PACED
from composer_loopprof.tracing.headroom import Headroom


@pytest.fixture(scope="module")
def root(h100_runs, tmp_path_factory):
    root = tmp_path_factory.mktemp("h100")
    for path in h100_runs.glob("*/*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                # A report needs only a trace's digest, which is in the record. The files take 500 MB.
                if member.isfile() and not member.name.endswith(".pickle"):
                    target = root / path.parent.name / member.name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(
                        b"" if "trace.json" in member.name else archive.extractfile(member).read()
                    )
    return root


@pytest.fixture(scope="module")
def runs(root):
    """Gives each run's summary and truth, under a name such as "changes/harmless_item/before"."""
    found = {}
    for folder in (records.parent for records in root.rglob("loopprof")):
        truth = json.loads(path.read_text()) if (path := folder.parent / "truth.json").exists() else {}
        found[folder.relative_to(root).as_posix().removesuffix("/run")] = (
            load(folder),
            truth.get(folder.name, truth),
        )
    return found


def kinds(run):
    return [finding["kind"] for finding in run[0].to_dict()["findings"]]


def changes(runs):
    return {name: run for name, run in runs.items() if name.startswith("changes/")}


def test_every_run_folder_opens_whole(runs, h100_runs):
    archives = {f"{path.parent.name}/{path.name.split('.')[0]}" for path in h100_runs.glob("*/*.tar.xz")}
    assert {"/".join(name.split("/")[:2]) for name in runs} == archives
    for name, (summary, _) in runs.items():
        report = summary.to_dict()
        assert not report["damage"] and "H100" in report["run"]["machine"]["gpu"], name
        assert str(summary) and summary.to_csv(), name
        if "/oom_" not in name:
            train = report["streams"]["train"]
            assert train["step"]["device"]["count"] >= train["steps"] - 1 and train["kernels"], name


@pytest.mark.parametrize("name", ["casebook/resnet_in_a_plain_loop", "casebook/resnet_under_lightning"])
def test_idle_time_that_tracing_caused_is_not_billed_to_a_healthy_job(runs, name):
    assert kinds(runs[name]) == []
    assert runs[name][0].to_dict()["overhead"]["after_tracing_s"] > 0


@pytest.mark.parametrize("name", ["casebook/small_batch", "changes/eager_to_graph/before"])
def test_a_job_that_is_bound_by_launches_keeps_its_finding(runs, name):
    assert kinds(runs[name]) == ["gpu_idle"]


def test_the_first_finding_is_right_for_each_recorded_mistake(runs):
    cases = pytest.importorskip("benchmarks.gpu.cases").CASES
    recorded = [case for case in cases if f"casebook/{case.name}" in runs]
    assert len(recorded) == 12
    for case in recorded:
        first = runs[f"casebook/{case.name}"][0].to_dict()["findings"][0]
        # The lines have moved since the recording, which holds their text.
        assert case.is_named_by(first) if case.setting else f"{MARK}`" in first["evidence"], case.name


def test_the_stated_lasting_cost_is_the_one_that_was_measured(runs):
    errors = []
    for summary, truth in changes(runs).values():
        [stream] = summary._analysis.streams
        stated_s = (summary.to_dict()["overhead"]["after_tracing_s"] or 0) / stream.is_after_first_trace.sum()
        true_ms = max(0, truth["step_after_ms"] - truth["step_ms"])
        errors.append(abs(1000 * stated_s - true_ms) / truth["step_ms"])
    assert np.mean(errors) == approx(0, abs=0.02) and max(errors) < 0.12


def replayed(stream):
    """Gives each row's Headroom. A record has only phases, so each is one interval."""
    depth_s, rows = 0.0, [Headroom() for _ in range(len(stream.rows))]
    for row, headroom in enumerate(rows):
        for phase, (host, device) in enumerate(zip(stream.host.phases.T, stream.times.phases.T, strict=True)):
            host_s, device_s = float(host[row]), float(device[row])
            depth_s = max(0.0, depth_s + device_s - host_s)
            if host_s:
                headroom.add(phase, host_s, device_s, depth_s)
    return rows


def estimated_share(stream):
    rows = replayed(stream)
    steps = [rows[row] for row in np.flatnonzero(stream.is_step & ~stream.is_after_first_trace)[4:]]
    return sum(one.lasting_cost_s for one in steps) / sum(one.step_s for one in steps)


@pytest.mark.parametrize(
    ("name", "is_idle"),
    [
        ("casebook/small_batch/run", True),
        ("changes/eager_to_graph/before", True),
        ("changes/harmless_item/before", False),
        ("casebook/accuracy_on_the_cpu/run", False),
        ("casebook/no_workers/run", False),
    ],
)
def test_the_clock_and_the_samples_find_a_launch_bound_job_without_its_trace(
    root, monkeypatch, name, is_idle
):
    def quantity(stream, name, recorded=Stream.quantity):
        if name == HOST_PACED:
            return np.array([row.host_paced_s for row in replayed(stream)])
        return recorded(stream, name)

    monkeypatch.setattr(Stream, "quantity", quantity)
    shutil.copytree(root / name, "run", ignore=shutil.ignore_patterns("*.cycles", "torch_traces"))
    found = [finding for finding in load("run").to_dict()["findings"] if finding["kind"] == "gpu_idle"]
    assert len(found) == is_idle
    assert all(
        "No kernels were traced" in one["evidence"] and "Launch less" in one["advice"] for one in found
    )


def test_the_device_clock_foresees_which_jobs_a_trace_slows(runs):
    slowed, held_back = set(), set()
    for name, (summary, truth) in changes(runs).items():
        if truth["step_after_ms"] > 1.03 * truth["step_ms"]:
            slowed.add(name)
        if estimated_share(summary._analysis.streams[0]) > 0.01:
            held_back.add(name)
    assert slowed and slowed <= held_back
    assert len(held_back - slowed) <= (len(changes(runs)) - len(slowed)) / 4


@pytest.mark.parametrize("job", ["pageable_floats", "accuracy_on_the_cpu", "average_on_the_cpu"])
def test_a_line_that_copies_gets_one_finding_and_its_twins_step(runs, job):
    summary, truth = runs[f"casebook/{job}"]
    [found] = summary.to_dict()["findings"]
    assert found["kind"] == "slow_copies" and found["where"]
    assert found["expected_step_s"] == approx(truth["twin_step_ms"] / 1000, rel=0.2)


def test_a_gpu_that_is_often_idle_gets_no_all_clear(h100_runs, tmp_path):
    with tarfile.open(h100_runs / "casebook/resnet_under_lightning.tar.xz") as archive:
        archive.extractall(tmp_path)
    text = " ".join(str(load(tmp_path / "resnet_under_lightning/run")).split())
    assert "no all-clear: the GPU does not compute" in text and "bounds the job" not in text
