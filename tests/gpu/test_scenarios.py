"""The profiler beside CUDA graphs, torch.compile, NCCL and failures, on a real GPU."""

from pathlib import Path

import pytest

from composer_loopprof import load
from tests.support.processes import run_python
from tests.support.traces import spans, trace_paths

from .scenarios import STEPS

pytestmark = pytest.mark.gpu


def report_of(scenario, status=0):
    job = run_python("-m", "tests.gpu.scenarios", scenario)
    print(job.stdout, job.stderr)
    assert job.returncode == status
    return load("run").to_dict()


@pytest.mark.parametrize(
    "scenario",
    [
        "same_weights",
        "host_stays_ahead",
        "captures_graphs",
        "compiled",
        "compiled_with_graphs",
        "compiled_with_graphs_and_a_budget",
        "scaled_and_checkpointed",
        "on_a_side_stream",
        "with_every_option",
        "ddp",
        "two_ranks",
        "fsdp",
        "automatic_microbatches",
    ],
)
def test_the_job_is_unharmed_and_has_device_times_and_kernels(scenario):
    if scenario == "automatic_microbatches":
        pytest.importorskip("composer")
    report = report_of(scenario)
    assert report["warnings"] == []
    assert report["streams"]["train"]["step"]["device"]["count"] >= STEPS - 1
    assert trace_paths("run") and all(spans(path, "kernel") for path in trace_paths("run"))


@pytest.mark.parametrize(("scenario", "status"), [("out_of_memory", 1), ("preempted", 143)])
def test_a_job_that_ends_in_a_cycle_keeps_its_exit_status_and_the_partial_trace(scenario, status):
    assert [(trace["steps"], trace["partial"]) for trace in report_of(scenario, status)["traces"]] == [
        ([11, 12], True)
    ]


@pytest.mark.parametrize("subject", ["too large", "growing", "fragmented"])
def test_a_lack_of_memory_gets_its_cause_its_line_and_a_snapshot(subject):
    report = report_of(subject.replace(" ", "_"), status=1)
    finding, [snapshot] = report["findings"][0], Path("run").rglob("*.pickle")
    assert (finding["kind"], finding["subject"]) == ("out_of_memory", subject) and not report["warnings"]
    assert finding["where"]["file"].endswith("scenarios.py")
    assert report["memory"]["limit_bytes"] == pytest.approx(2e9, rel=0.01)
    assert load(snapshot).to_dict()["memory"]["peak_bytes"] > 10**9


def test_a_caught_error_is_no_failure_and_the_jobs_own_history_and_observer_work():
    report = report_of("with_its_own_history")
    assert report["state"] == "finished" and "out_of_memory" not in [
        one["kind"] for one in report["findings"]
    ]


def test_outputs_that_are_kept_are_a_leak_of_gpu_memory():
    found = [(finding["kind"], finding["subject"]) for finding in report_of("keeps_outputs")["findings"]]
    assert ("memory_growth", "GPU memory") in found


UNCHANGED_SCRIPT = """
import torch
from torch.utils.data import DataLoader

model = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in DataLoader(torch.randn(40 * 64, 1024), 64, num_workers=2, pin_memory=True):
    optimizer.zero_grad()
    model(batch.cuda(non_blocking=True)).sum().backward()
    optimizer.step()
"""


def test_an_unchanged_script_gets_device_times():
    Path("train.py").write_text(UNCHANGED_SCRIPT)
    job = run_python("-m", "composer_loopprof", "run", "--folder", "run", "train.py")
    assert job.returncode == 0, job.stderr
    phases = load("run").to_dict()["streams"]["train"]["phases"]
    assert all(phases[name]["device"]["total_s"] > 0 for name in ("forward", "backward", "optimizer"))
