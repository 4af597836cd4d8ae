"""Public traces of real GPUs: each report tells the story that is known of its trace."""

import csv
import re
from functools import cache

import pytest
from pytest import approx

from composer_loopprof import load
from composer_loopprof.traces.collectives import CALL
from composer_loopprof.traces.folder import digest_file
from tests.support.processes import ROOT

ABOUT_WAITING = {"input_bound", "host_sync", "gpu_idle", "slow_copies", "exposed_communication", "straggler"}


@pytest.fixture(scope="module")
def story(gpu_traces):
    @cache
    def read(name):
        """The report, its GPU's totals, and its findings by kind."""
        path = gpu_traces / name
        report = load(path if path.is_dir() else f"{path}.json.gz").to_dict()
        gpu = report["trace"]["gpu"]
        assert sum(gpu["idle_causes"].values()) == approx(gpu["idle_s"])
        return report, gpu, {finding["kind"]: finding for finding in report["findings"]}

    return read


def whole_s(gpu):
    return gpu["busy_s"] + gpu["copy_s"] + gpu["idle_s"]


@pytest.mark.parametrize(
    ("name", "kernels", "kernel_ms", "kinds"),
    [
        ("tracelens/h100_bert_small", 60, 0.31, {"gpu_idle"}),
        ("tracelens/h100_timesformer", 446, 154.86, {"gpu_idle", "unfused_attention"}),
        ("tracelens/h100_qwen", 1465, 45.43, {"unfused_operators"}),
        ("tracelens/mi300_resnet_act_checkpoint", 2995, 97.26, {"exposed_communication"}),
        ("tracelens/compile_triton", 12, 12.55, set()),
        ("tracelens/vllm_graph", 425, 10.67, set()),
        ("kineto/resnet50_workers0", 8772, 591.53, {"input_bound", "full_precision"}),
        ("kineto/resnet50_workers4", 8868, 594.87, {"full_precision"}),
        ("a100_pageable_copies", 79, 10.69, {"slow_copies"}),
        ("v100_harmless_syncs", 9876, 801.86, {"full_precision"}),
        ("v100_healthy_ddp", 4350, 468.15, {"full_precision"}),
    ],
)
def test_the_totals_and_the_kinds_of_finding(story, name, kernels, kernel_ms, kinds):
    _, gpu, found = story(name)
    assert (gpu["kernels"], 1000 * gpu["kernel_s"]) == (kernels, approx(kernel_ms, abs=0.005))
    assert set(found) == kinds


def published_ms(gpu_traces, name):
    with (gpu_traces / "tracelens/expected" / name / "gpu_timeline.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get("is_recompute") != "True"]
    return {row["type"]: float(row["time ms"]) for row in rows}


@pytest.mark.parametrize("name", ["h100_bert_small", "h100_timesformer", "h100_qwen", "compile_triton"])
def test_totals_are_within_a_percent_of_tracelens(story, gpu_traces, name):
    """TraceLens leaves out kernels that have no launch, and counts memsets as computing."""
    _, gpu, _ = story(f"tracelens/{name}")
    theirs, own_ms = published_ms(gpu_traces, name), 1000 * (gpu["busy_s"] - gpu["carried_over_s"])
    assert own_ms == approx(theirs["computation_time"], rel=0.01)
    assert own_ms + 1000 * gpu["copy_s"] == approx(theirs["busy_time"], rel=0.01)


def collectives_s(path):
    calls = b"".join(series.calls for series in digest_file(str(path)).digest.collectives)
    return sum(seconds for _, seconds, _ in CALL.iter_unpack(calls))


def test_communication_is_within_a_percent_of_tracelens(gpu_traces):
    """Its other totals for this trace leave out the kernels that recompute activations."""
    name = "mi300_resnet_act_checkpoint"
    ours_ms = 1000 * collectives_s(gpu_traces / f"tracelens/{name}.json.gz")
    assert ours_ms == approx(published_ms(gpu_traces, name)["total_comm_time"], rel=0.01)


def test_launch_bound(story):
    _, gpu, found = story("tracelens/h100_bert_small")
    assert gpu["idle_causes"]["launch"] > 0.9 * whole_s(gpu) and whole_s(gpu) == approx(0.0044, rel=0.01)
    assert "61 times a step" in found["gpu_idle"]["evidence"]
    assert (
        "torch.compile" in found["gpu_idle"]["advice"] and "use a larger batch" in found["gpu_idle"]["advice"]
    )


def test_preprocessing_on_the_host_is_not_launch_bound(story):
    _, gpu, found = story("tracelens/h100_timesformer")
    assert gpu["idle_causes"]["host_code"] == approx(0.217, rel=0.01) and gpu["idle_causes"]["launch"] < 0.002
    assert found["gpu_idle"]["where"]["function"] == "run_on_input"
    assert "transformers/" in found["gpu_idle"]["evidence"]
    assert "torch.compile" not in found["gpu_idle"]["advice"]


def test_kernels_without_a_launch(story):
    assert story("tracelens/h100_qwen")[1]["carried_over_s"] == approx(0.01367, abs=5e-6)


def test_exposed_communication(story):
    _, gpu, found = story("tracelens/mi300_resnet_act_checkpoint")
    assert gpu["exposed_communication_s"] / whole_s(gpu) == approx(2 / 3, abs=0.05)
    assert found["exposed_communication"]["subject"] == "nccl:all_reduce"


def test_a_graph_without_steps(story):
    report, gpu, _ = story("tracelens/vllm_graph")
    assert (report["trace"]["steps"], gpu["carried_over_s"], report["warnings"]) == (0, 0, [])
    assert whole_s(gpu) == approx(0.0191, abs=5e-5)


def test_a_loader_without_workers_and_its_fix(story):
    report, _, found = story("kineto/resnet50_workers0")
    assert report["trace"]["steps"] == 6 and "takes 416 ms of 1.05 s" in found["input_bound"]["evidence"]
    assert "num_workers=0" in found["input_bound"]["advice"]
    assert story("kineto/resnet50_workers4")[1]["idle_causes"]["data"] <= 0.0085


def test_pageable_copies_in_a_trace_of_start_up(story):
    report, _, found = story("a100_pageable_copies")
    copies = found["slow_copies"]
    assert (copies["seconds"], copies["subject"]) == (approx(0.0555, rel=0.01), "aten::to")
    assert "4.4 GB/s" in copies["evidence"] and "pin_memory=True" in copies["advice"]
    assert "start-up" in report["warnings"][0]


def test_long_syncs_on_a_busy_gpu(story):
    _, gpu, _ = story("v100_harmless_syncs")
    assert (gpu["idle_s"], whole_s(gpu)) == approx((0.027, 0.744), abs=0.0015)
    assert gpu["idle_causes"]["host_sync"] < 0.001


def test_a_healthy_job_in_fp32(story):
    _, gpu, found = story("v100_healthy_ddp")
    assert gpu["idle_s"] / whole_s(gpu) == approx(0.02, abs=0.005) and not ABOUT_WAITING & set(found)
    assert "fp16" in found["full_precision"]["advice"] and "TF32" not in found["full_precision"]["advice"]


def test_the_last_of_eight_ranks(story):
    report, _, found = story("dlrm_8_ranks")
    rows = report["collectives"]
    assert report["trace"]["ranks"] == list(range(8))
    assert sum(row["count"] for row in rows) == 8
    assert sum(row["transfer_s"] for row in rows) == approx(217e-6)
    assert (rows[0]["name"], rows[0]["last_rank"], found["straggler"]["rank"]) == ("nccl:all_to_all", 7, 7)


@pytest.mark.parametrize(("rank", "wait_ms"), [(1, 11.1), (7, 1.5)])
def test_what_a_rank_of_the_eight_waits(gpu_traces, rank, wait_ms):
    [path] = (gpu_traces / "dlrm_8_ranks").glob(f"worker{rank}_*")
    assert 1000 * (collectives_s(path) - 217e-6) == approx(wait_ms, abs=0.05)


def test_the_guide_shows_real_output(gpu_traces):
    guide = (ROOT / "docs/gpu-not-busy.md").read_text()
    samples = re.findall(r"^\$ loopprof report (\S+)\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    assert len(samples) == 6
    for name, sample in samples:
        [path] = gpu_traces.rglob(name)
        assert set(sample.splitlines()) <= set(str(load(path)).splitlines())
