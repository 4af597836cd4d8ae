"""Real jobs on a real GPU, for `make test-gpu`. Everywhere else they run on the simulated one."""

import gc
from dataclasses import replace

import pytest
from pytest import approx

from benchmarks.gpu import cost, synthetic
from benchmarks.gpu.synthetic import COMPUTE_BOUND, LAUNCH_BOUND, PAGEABLE_COPIES, STRAY_SYNC, Job
from composer_loopprof import Profiler, cyclic_schedule, load

from .cards import CARDS, card_of

pytestmark = pytest.mark.usefixtures("card_to_itself", "on_a_free_machine")

TRACED_STEPS = 3
ABOUT_WAITING = {"input_bound", "host_sync", "gpu_idle", "slow_copies", "slow_callback"}


@pytest.fixture(params=CARDS)
def card(request):
    with card_of(request.param) as card:
        yield card


def report_of(host, job, card):
    if host != "plain":
        pytest.importorskip(host)
    schedule = cyclic_schedule(skip_first=10, active=TRACED_STEPS)
    # Beside a simulated GPU, stack samples would blame the simulator's own code.
    getattr(synthetic, host)(job, card, Profiler(schedule, folder="run", sample_stacks=card.is_real))
    print(summary := load("run"))
    return summary.to_dict()


@pytest.mark.parametrize("host", ["plain", "composer", "transformers"])
def test_a_busy_gpus_phases_are_as_long_as_their_kernels(host, card):
    # After a trainer has read the loss, the GPU waits for the first launch. In a long phase that is little.
    report = report_of(host, replace(COMPUTE_BOUND, large_layers=32), card)
    train = report["streams"]["train"]
    for phase in ("forward", "backward"):
        kernels_s = sum(row["self_s"] for row in train["kernels"] if row["phase"] == phase)
        assert train["phases"][phase]["device"]["p50_s"] == approx(kernels_s / TRACED_STEPS, rel=0.15)
    assert (
        max(train["phases"], key=lambda phase: train["phases"][phase]["device"]["p50_s"] or 0) == "backward"
    )
    assert train["step"]["device"]["count"] >= card.steps - 1  # the last may still be queued
    assert sum(row["device"]["total_s"] for row in train["phases"].values()) < 1.05 * train["wall_s"]
    assert report["run"]["machine"]["gpu_memory_gb"] > 1 and report["warnings"] == []
    if host == "plain":  # the trainers wait for the loss in every step
        assert not ABOUT_WAITING & {finding["kind"] for finding in report["findings"]}


@pytest.mark.parametrize(
    ("job", "kind", "words"),
    [
        pytest.param(LAUNCH_BOUND, "gpu_idle", "Launch less", id="launch-bound"),
        pytest.param(STRAY_SYNC, "host_sync", "aten::item", id="stray sync"),
        pytest.param(PAGEABLE_COPIES, "slow_copies", "pin_memory", id="pageable copies"),
    ],
)
def test_the_bottleneck_is_the_first_finding(job, kind, words, card):
    first, *_ = (one for one in report_of("plain", job, card)["findings"] if one["kind"] in ABOUT_WAITING)
    assert first["kind"] == kind and words in first["evidence"] + first["advice"]


@pytest.mark.parametrize("host", ["plain", "transformers"])
def test_workers_that_start_after_training_survive(host, card):
    gc.collect()  # so that the workers can find only this job's garbage
    report = report_of(host, Job(large_layers=1, evaluation_workers=2), card)
    assert report["streams"]["eval"]["steps"] == 4 and report["warnings"] == []


FAILING_JOB = """
import sys
from benchmarks.gpu.synthetic import Job, plain
from composer_loopprof import Profiler, cyclic_schedule
from tests.gpu.cards import card_of

with card_of(sys.argv[1]) as card:
    # torch aborts the process if it frees a pinned tensor after a kernel has failed.
    job = Job(large_layers=1, reads_a_value=True, bad_token_at=3, pins_batches=False)
    plain(job, card, Profiler(cyclic_schedule(), folder="run") if sys.argv[2] == "profiled" else None)
"""


@pytest.mark.parametrize("kind", CARDS)
def test_a_device_side_assert_keeps_its_exception_its_exit_status_and_the_partial_trace(warm_python, kind):
    twin, job = (warm_python(FAILING_JOB, kind, how) for how in ("bare", "profiled"))
    assert twin.returncode == 1, twin.stderr
    assert job.returncode == 1, job.stderr
    traceback = job.stderr.rpartition("Traceback (most recent call last)")[2]
    assert "in forward" in traceback and "CUDA error" in traceback
    assert [(trace["steps"], trace["partial"]) for trace in load("run").to_dict()["traces"]] == [
        ([1, 2, 3], True)
    ]


def test_the_benchmark_runs():
    with card_of("simulated") as card:
        rows = cost.measure(replace(card, steps=8), rounds=1)
    ratios = [float(result.partition("x")[0]) for _, result, _, _ in rows if "x" in result]
    assert ratios == [approx(1, rel=0.5)] * 4
