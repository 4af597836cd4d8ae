"""A loop behind torchdata's StatefulDataLoader, which has a worker loop of its own."""

from pathlib import Path

import pytest

from composer_loopprof.analysis.cpu import cpu_use
from composer_loopprof.summary import analyse

from ..support.processes import run_python

JOB = Path(__file__).with_name("jobs") / "stateful_loader.py"


@pytest.mark.parametrize(
    "command",
    [["-m", "composer_loopprof", "run", "--folder", "run", JOB, "fork"], [JOB, "spawn", "run"]],
    ids=["run, fork", "attach, spawn"],
)
def test_the_workers_slow_line_cpu_and_memory_are_seen(command):
    job = run_python(*command)
    assert job.returncode == 0, job.stderr
    analysis = analyse("run", None, None)
    report, (stream,) = analysis.report, analysis.streams
    train = report["streams"]["train"]
    assert (train["steps"], stream.quantity("samples").sum()) == (80, 320)

    findings = {finding["kind"]: finding for finding in report["findings"]}
    assert "slow_code" not in findings
    assert findings["input_bound"]["where"]["function"] == "__getitem__"
    assert train["hot_lines"][0]["process"] == "worker"
    assert "background workers" not in findings["input_bound"]["advice"]

    assert cpu_use(stream).workers.running > 0
    assert stream.counter("memory/workers", "private_gb")["value"].max() > 0
