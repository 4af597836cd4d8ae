"""Advice fits the evidence, and names only the settings of the job's own trainer."""

import os
import subprocess
import sys

import pytest

from composer_loopprof.analysis.findings.code import line_advice
from composer_loopprof.analysis.samples import Line
from composer_loopprof.analysis.streams import Stream
from composer_loopprof.record import processes

from .support import add, findings_of
from .test_cpu import TWO_WORKERS, report_with


@pytest.mark.parametrize(("rows", "fix"), [(2_048, None), (32, {"id": "num_workers", "value": 1})])
def test_rows_that_cost_next_to_nothing_are_fetched_as_a_batch(rows, fix):
    [found] = findings_of(add("data", 0.04), loader={"num_workers": 0, "batch_size": rows})
    assert ("BatchSampler" in found["advice"], found["fix"]) == (fix is None, fix)
    assert "disk" not in found["advice"]


@pytest.mark.parametrize(("worker_cores", "words"), [(1, "share one core"), (4, "Set num_workers=3")])
def test_workers_that_share_one_core_get_no_more_workers(worker_cores, words):
    options = {"plant": add("data", 0.05), "loader": TWO_WORKERS, "limits": {"worker_cores": worker_cores}}
    [found] = report_with((50, 0), workers=(100, 100 * (worker_cores == 1)), **options)["findings"]
    assert words in found["advice"] and bool(found["fix"]) == (worker_cores > 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's affinity")
def test_the_workers_cores_are_read(monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        os.sched_setaffinity(child.pid, {min(os.sched_getaffinity(0))})
        monkeypatch.setattr(processes, "loader_workers", lambda: [child.pid])
        assert processes.worker_cores() == 1


@pytest.mark.parametrize(
    ("trainer", "words"), [("plain", "Set num_workers=1"), ("transformers", "Set dataloader_num_workers=1")]
)
def test_the_loaders_settings_are_the_trainers(monkeypatch, trainer, words):
    monkeypatch.setattr(Stream, "trainer", trainer)
    [found] = findings_of(add("data", 0.04), loader={"num_workers": 0})
    assert words in found["advice"]


def test_a_job_on_one_cpu_hears_nothing_of_ranks_or_a_gpu():
    found = findings_of(lambda times: (add("Callback0", 0.02)(times), add("checkpoint", 1, [50, 150])(times)))
    assert len(found) == 2 and not any("rank" in one["advice"] or "GPU" in one["advice"] for one in found)


@pytest.mark.parametrize(
    ("calls", "words", "may_loop"),
    [
        ("torch.save", "Save less often", False),
        ("torch.empty_cache", "Remove torch.cuda.empty_cache()", False),
        ("numpy.percentile", "Do it less often", False),
        (None, "Do it less often", True),
    ],
)
def test_only_a_line_that_may_loop_in_python_is_told_so(calls, words, may_loop):
    advice = line_advice(Line("train.py", 1, "main", None, True, False, calls, 1.0, 0.0, 9))
    assert words in advice and ("loops in Python" in advice) == may_loop
