"""Jobs on a real H100, before and after one change: the change is named, and its gain predicted."""

import json
import re
import shutil
import tarfile
from functools import cache
from statistics import median

import pytest

from composer_loopprof import compare, load
from tests.support.processes import ROOT

# Each pair that gains 15% or more, with the kinds that name its change.
PAIRS = {
    "attention_by_hand": {"unfused_attention"},
    "channels_first": {"memory_layout"},
    "eager_to_compiled": {"unfused_operators"},
    "odd_vocabulary": {"unaligned_shapes"},
    "conv_tf32_to_bf16": {"full_precision"},
    "optimizer_default": {"unfused_optimizer"},
    "needless_recompute": {"recomputation"},
    "fp32_to_bf16": {"full_precision"},
    "fp32_to_tf32": {"full_precision"},
    "benchmark_with_new_shapes": {"autotuning"},
    "experts_by_mask": {"host_sync"},
    "eager_to_graph": {"gpu_idle"},
}


@pytest.fixture(scope="module")
def folder_of(h100_runs, tmp_path_factory):
    root = tmp_path_factory.mktemp("changes")

    @cache
    def unpack(name):
        [path] = h100_runs.glob(f"*/{name}.tar.xz")
        with tarfile.open(path, "r|xz") as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                (root / member.name).parent.mkdir(parents=True, exist_ok=True)
                (root / member.name).write_bytes(archive.extractfile(member).read())
        return root / name

    return unpack


@pytest.fixture(scope="module")
def summary_of(folder_of):
    return cache(lambda name, run="before": load(folder_of(name) / run))


def findings_in(summary):
    return summary.to_dict()["findings"]


def right_finding(summary, name):
    return next(one for one in findings_in(summary)[:2] if one["kind"] in PAIRS[name])


def seconds_in_a_step(summary, kinds):
    seconds = sum(one["seconds"] for one in findings_in(summary) if one["kind"] in kinds)
    return seconds / summary.to_dict()["streams"]["train"]["steps"]


@pytest.mark.parametrize("name", ["attention_by_hand", "channels_first", "optimizer_default"])
def test_memory_bound_kernels_cast_no_doubt_on_the_flops(summary_of, name):
    assert not [line for line in summary_of(name).to_dict()["not_checked"] if line.startswith("FLOPs")]


@pytest.mark.parametrize("name", PAIRS)
def test_the_change_is_named_and_then_gone(summary_of, name):
    before, after = summary_of(name), summary_of(name, "after")
    found = right_finding(before, name)
    assert found["module"] or found["where"] or found["kind"] == "gpu_idle"
    assert seconds_in_a_step(after, PAIRS[name]) < seconds_in_a_step(before, PAIRS[name]) / 4
    for summary in (before, after):
        step_s = summary.to_dict()["streams"]["train"]["step_s"]
        assert all((one["expected_step_s"] or 0) <= 0.95 * step_s for one in findings_in(summary))


# What the GPU spent less time on, by what each change does.
SAVED = {
    "attention_by_hand": "elementwise kernels",
    "channels_first": "normalization kernels",
    "eager_to_compiled": "elementwise kernels",
    "odd_vocabulary": "matmul kernels",
    "conv_tf32_to_bf16": "convolution kernels",
    "optimizer_default": "optimizer kernels",
    "needless_recompute": "matmul kernels",
    "fp32_to_bf16": "matmul kernels",
    "fp32_to_tf32": "matmul kernels",
    "benchmark_with_new_shapes": "idle time",
    "experts_by_mask": "idle time",
    "eager_to_graph": "idle time",
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_pair_compares_as_faster_and_says_why(summary_of, name):
    comparison = compare(summary_of(name), summary_of(name, "after"), fail_above=0)
    result = comparison.to_dict()
    assert result["streams"]["train"]["verdict"] == "faster" and not result["failed"]
    assert {row["kind"] for row in result["findings"]["gone"]} == PAIRS[name]
    assert f"in {SAVED[name]} (" in " ".join(str(comparison).split())


def test_a_finding_on_kernels_is_not_gone_from_a_run_without_traces(summary_of, folder_of):
    untraced = shutil.ignore_patterns("*.cycles", "torch_traces")
    shutil.copytree(folder_of("odd_vocabulary") / "before", "untraced", ignore=untraced)
    findings = compare(summary_of("odd_vocabulary"), "untraced").to_dict()["findings"]
    assert not findings["gone"] and {row["reason"] for row in findings["not_checked"]} == {
        "B has no traced kernels."
    }


def test_the_guide_to_comparing_shows_real_output(summary_of):
    pattern = r"^\$ loopprof compare (\w+)/before \1/after\nA: .*?\nB: .*?\n(.*?)^```"
    [(name, sample)] = re.findall(pattern, (ROOT / "docs/compare.md").read_text(), re.DOTALL | re.MULTILINE)
    assert sample.strip() in str(compare(summary_of(name), summary_of(name, "after")))


def error_of(found, folder):
    measured_ms = json.loads((folder / "truth.json").read_text())["after"]["step_ms"]
    return abs(1000 * found["expected_step_s"] / measured_ms - 1)


def test_the_expected_step_is_within_a_tenth_at_the_median(summary_of, folder_of):
    assert median(error_of(right_finding(summary_of(name), name), folder_of(name)) for name in PAIRS) < 0.1


@pytest.mark.parametrize("name", ["eager_to_compiled", "fp32_to_bf16"])
def test_the_traces_alone_tell_the_same(folder_of, name):
    [traces] = (folder_of(name) / "before/torch_traces").iterdir()
    assert error_of(right_finding(load(traces), name), folder_of(name)) < 0.2


@pytest.mark.parametrize("name", ["harmless_item", "constant_from_the_host"])
def test_a_harmless_sync_stays_harmless(summary_of, name):
    assert {one["kind"] for one in findings_in(summary_of(name))} <= {"unfused_operators", "gpu_idle"}


def test_many_syncs_and_autotuning_go_before_their_symptoms(summary_of):
    first, *_ = findings_in(summary_of("experts_by_mask"))
    assert "474 times a step" in first["evidence"] and "result[chosen]" in first["evidence"]
    assert findings_in(summary_of("benchmark_with_new_shapes"))[0]["kind"] == "autotuning"


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("launch_blocking", "CUDA_LAUNCH_BLOCKING=1 is set"),
        ("anomaly_detection", "anomaly detection is on"),
        ("empties_the_cache", "80 cudaFree and 80 cudaMalloc calls a step"),
    ],
)
def test_idle_time_goes_to_its_cause_and_not_to_the_launches(summary_of, job, words):
    first, *others = findings_in(summary_of(job, "run"))
    assert words in first["evidence"] and "gpu_idle" not in [one["kind"] for one in others]


def test_gpt2s_activation_is_found(summary_of):
    [found] = findings_in(summary_of("gpt2_under_composer", "run"))
    assert found["kind"] == "unfused_operators" and found["module"].endswith("mlp.act")
    assert "compile_config={}" in found["advice"] and "nn.GELU" in found["advice"]


def test_the_readme_shows_real_output(summary_of):
    [sample] = re.findall(r"^```text\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert sample in str(summary_of("attention_by_hand"))


def test_the_guide_shows_real_output(summary_of):
    guide = (ROOT / "docs/gpu-busy.md").read_text()
    samples = re.findall(r"^\$ loopprof report (\w+)/(\w+)\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    assert len(samples) == guide.count("$ loopprof report") > 3
    for name, run, sample in samples:
        summary = summary_of(name) if run == "before" else summary_of(name, run)
        assert set(sample.splitlines()) <= set(str(summary).splitlines())
