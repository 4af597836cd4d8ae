"""How a script under `loopprof run` ends, and what the report and the gate make of that."""

import json
import signal
from pathlib import Path

import pytest

from composer_loopprof import compare, load

from ..hosts.test_run import loopprof_run, write
from .support import SCRIPTS

JOB = """import multiprocessing, os, signal, sys
from parts import *

def train(each_step=lambda step: None, each_epoch=lambda epoch: None):
    model, optimizer = model_and_optimizer()
    model.last.register_forward_pre_hook(lambda *_: in_forward(step))
    for epoch in range(2):
        for step, x in enumerate(loader(6), 6 * epoch):
            update(optimizer, model(x).sum())
            each_step(step)
        each_epoch(epoch)

def at(number, action):
    return lambda step: action() if step == number else None

def fail():
    raise KeyError("a secret")

def leave():
    raise SystemExit(2)

in_forward = lambda step: None
"""
LINE = JOB.count("\n") + 1  # the first of each ending
FAIL = JOB.splitlines().index('    raise KeyError("a secret")') + 1
QUIET = ["trace_streams=[]", "quiet=true"]


def ended(report):
    error = report["error"]
    if error is None:
        return report["state"], None
    line = error["where"] and error["where"]["line"]
    return report["state"], (error["type"], error["step"], error["phase"], line, error["module"])


@pytest.mark.parametrize(
    ("ending", "state", "error"),
    [
        ("train()", "finished", None),
        ("sys.exit(train())", "finished", None),
        ("in_forward = at(7, fail); train()", "failed", ("KeyError", 7, "forward", FAIL, "")),
        ("in_forward = at(0, fail); train()", "failed", ("KeyError", 0, "forward", FAIL, "")),
        ("train(at(3, fail))", "failed", ("KeyError", 4, "other", FAIL, None)),
        ("train(each_epoch=at(0, fail))", "failed", ("KeyError", 6, "other", FAIL, None)),
        ("train(at(3, lambda: sys.exit(0)))", "failed", ("SystemExit", 4, "other", LINE, None)),
        ("in_forward = at(7, lambda: exit(1)); train()", "failed", ("SystemExit", 7, "forward", LINE, None)),
        ("train(); fail()", "finished", ("KeyError", None, None, FAIL, None)),
        ("train(); sys.exit(3)", "finished", ("SystemExit", None, None, LINE, None)),
        ("model_and_optimizer(); fail()", "failed", ("KeyError", None, None, FAIL, None)),
        ("Net()(torch.ones(4)); model_and_optimizer(); fail()", "failed", None),
        (
            "try: train(at(3, fail))\nexcept KeyError: sys.exit(1)",
            "failed",
            ("KeyError", 4, "other", FAIL, None),
        ),
    ],
)
def test_the_state_and_the_error_are_the_jobs_own(server, ending, state, error):
    Path("job.py").write_text(JOB + ending)
    alone, watched = server.run("job.py"), server.run("job.py", settings=QUIET)
    assert watched[:2] == alone[:2] and "loopprof" not in watched.err
    summary = load("run")
    found_state, found = ended(summary.to_dict())
    assert found_state == state
    if error or state == "finished":
        assert found == error
    assert "a secret" not in json.dumps(summary.to_dict()["error"])
    lead = " ".join(str(summary).split("\n\n")[0].split())
    assert ("ended the job" in lead) == (found is not None)


PREEMPTED = "signal.signal(15, lambda *_: sys.exit(143)); train(at(3, lambda: os.kill(os.getpid(), 15)))"


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [
        (PREEMPTED, 143, "failed"),
        ("train(at(3, leave))", 2, "failed"),
        ("try: sys.exit(1)\nexcept SystemExit: pass\nraise SystemExit(train())", 0, "finished"),
    ],
)
def test_an_exit_is_told_from_the_scripts_end(ending, status, state):
    script = write("job.py", JOB + ending)
    assert loopprof_run(script, env={"PYTHONPATH": str(SCRIPTS)})[0] == status
    report = load("loopprof_run").to_dict()
    assert report["run"]["name"].endswith(".py")
    assert report["state"] == state and (report["error"] is None) == (state == "finished")


def test_a_script_that_cannot_start_fails_the_gate(server, loopprof):
    Path("job.py").write_text(JOB + "train()")
    server.run("job.py", settings=QUIET)
    status, _, err = loopprof_run("--folder", "run", write("typo.py", "import no_such_module"))
    assert status == 1 and "loopprof" not in err
    assert ended(load("run").to_dict()) == ("failed", ("ModuleNotFoundError", None, None, 1, None))
    status, out, _ = loopprof("compare", "run", "--fail-above", "50")
    assert status == 1 and "Failed: B crashed with ModuleNotFoundError." in out and "are gone" not in out


@pytest.mark.parametrize(
    ("ending", "flaw"),
    [
        ("train(at(9, fail))", "crashed with KeyError"),
        ("train(at(9, lambda: sys.exit(0)))", "was cut short"),
        (
            "import time; train(at(9, lambda: time.sleep(1.5) or os.kill(os.getpid(), 9)))",
            "was killed in mid-run",
        ),
        ("train()", "is damaged"),
    ],
)
def test_the_gate_fails_a_run_that_is_not_whole(server, loopprof, ending, flaw):
    for text in ("train()", ending):
        Path("job.py").write_text(JOB + text)
        assert server.run("job.py", settings=QUIET).status in (0, 1, -signal.SIGKILL)
    if flaw == "is damaged":
        with max(Path("run/loopprof").glob("*.record")).open("r+b") as record:
            record.seek(-20, 2)
            record.write(bytes(10))
    status, out, _ = loopprof("compare", "run", "--fail-above", "1000")
    assert status == 1 and f"Failed: B {flaw}" in out
    assert loopprof("compare", "run")[0] == 0 and f"B {flaw}." in compare("run").to_dict()["warnings"]
    backwards = compare(load("run", run=2), load("run", run=1), fail_above=1000).to_dict()
    assert not backwards["failed"] and f"A {flaw}." in backwards["warnings"]


FOLDS = """
in_forward = lambda step: spend(int(sys.argv[1]))
for each_step in (lambda step: None, at(int(sys.argv[2]), fail)):
    child = multiprocessing.get_context("fork").Process(target=train, args=(each_step,))
    child.start()
    child.join()
"""


def test_one_commands_children_are_never_compared_with_each_other(server, loopprof):
    Path("job.py").write_text(JOB + FOLDS)
    server.run("job.py", "0", "-1", settings=QUIET)
    status, _, err = loopprof("compare", "run")
    assert status == 2 and "only the runs of one command" in err
    server.run("job.py", "5000", "-1", settings=QUIET)
    assert compare("run", fail_above=100).to_dict()["failed"] == ["train"]
    server.run("job.py", "5000", "2", settings=QUIET)
    assert compare("run", fail_above=100).to_dict()["flaws"] == ["B crashed with KeyError"]


def test_a_pool_loses_no_step_of_its_tasks(server):
    pool = """
def trial(number):
    train()
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(trial, range(4), chunksize=1)
"""
    Path("job.py").write_text(JOB + pool)
    assert server.run("job.py", settings=QUIET).status == 0
    reports = [load("run", run=1 + n).to_dict() for n in range(1 + len(load("run").to_dict()["other_runs"]))]
    assert {report["state"] for report in reports} == {"finished"}
    assert sum(report["streams"]["train"]["steps"] for report in reports) == 4 * 12
