"""A few rounds of `make soak`, with each job and each kind of fault once."""

import sys
from types import SimpleNamespace

import pytest

if sys.platform != "linux":
    pytest.skip("the faults need Linux", allow_module_level=True)

from benchmarks.soak.checks import Judge, dishonesty, harm
from benchmarks.soak.plan import STEPS, Fault, Plan, is_installed
from benchmarks.soak.runner import Runner

PLANS = [
    Plan("composer", (Fault("io errors", 0, seconds=0.3),)),
    Plan("transformers", (Fault("helper kills", 5, seconds=0.5), Fault("forks", 3))),
    Plan("plain", (Fault("frozen", 2, seconds=0.5), Fault("SIGUSR1", 23, delay_s=0.001))),
    Plan("two ranks", (Fault("full", 10, seconds=0.5),)),
]


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_a_job_with_faults_matches_its_twin_and_has_an_honest_record(runner, plan):
    if not is_installed(plan.job):
        pytest.skip(f"{plan.job} is not installed")
    problems, output = Judge(runner).play(plan)
    assert not problems, output


def test_the_checks_notice_harm_and_silent_losses(runner):
    with runner.finished(Plan("plain")) as job:
        assert not [*harm(job, job, [0]), *dishonesty(job)]
        twin = SimpleNamespace(weights=[[*job.weights[0][:-1], 0]], stdouts=[job.stdouts[0] + "a table"])
        status, weights, stdout = harm(job, twin, [1])
        assert "exit status" in status and "weights" in weights and "stdout" in stdout

        job.weights[0].append(0)
        next(job.place.run_folder.rglob("*.pt.trace.json")).write_text("{")
        steps, trace = dishonesty(job)
        assert f"{STEPS} of {STEPS + 1} steps" in steps and "does not open" in trace
