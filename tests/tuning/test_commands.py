"""The real commands, on a script that saves over a checkpoint at its start, in `finally` and at exit."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from composer_loopprof import load

from ..auto.support import SCRIPTS
from ..auto.test_launchers import TORCHRUN
from ..hosts.test_run import loopprof_run
from ..support import processes
from ..support.short_runs import contents

SCRIPT = """
import atexit, os, time, torch
from torch.utils.data import DataLoader, TensorDataset

def note_process(*_):
    with open("pids.log", "a") as log:
        print(os.getpid(), file=log)

def save():
    print("saving")
    torch.save(model.state_dict(), "saved/model.pt")

note_process()
torch.autograd.set_detect_anomaly(True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
save()
model.load_state_dict(torch.load("saved/model.pt"))
atexit.register(save)
try:
    for (x,) in DataLoader(TensorDataset(torch.randn(9999, 4)), num_workers=1, worker_init_fn=note_process):
        time.sleep(0.1 if torch.is_anomaly_enabled() else 0.02)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
finally:
    save()
"""


@pytest.fixture
def script(scratch):
    Path("saved").mkdir()
    Path("saved/model.pt").write_text("the user's")
    Path("train.py").write_text(SCRIPT)
    yield "train.py"
    assert contents("saved") == {"model.pt": b"the user's"} and Path("train.py").read_text() == SCRIPT
    pids = Path("pids.log").read_text().split()
    assert len(pids) >= 2 and all(processes.has_ended(int(pid)) for pid in pids)
    assert [path.name for path in scratch.iterdir() if "torchinductor" not in path.name] == []


def test_steps(script):
    status, out, err = loopprof_run("--steps", 3, script)
    assert (status, out) == (0, "saving\n"), err
    assert "train: 3 steps" in err and "were not kept: saved/model.pt" in err and "Error" not in err
    assert len(load("loopprof_run").to_dict()["traces"]) == 1


def test_steps_on_all_ranks():
    command = [*TORCHRUN, SCRIPTS / "distributed.py", "ddp"]
    status, _, err = loopprof_run("--steps", 5, *command, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert status == 0 and "Traceback" not in err, err
    for rank in (0, 1):
        report = load("loopprof_run", rank=rank).to_dict()
        train = report["streams"]["train"]
        assert (train["steps"], train["traced_steps"], report["state"]) == (5, 1, "finished")
    assert [path.name for path in Path().iterdir()] == ["loopprof_run"]


def test_tune_proves_a_fix_and_keeps_it_after_ctrl_c(script):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with processes.python("-m", "composer_loopprof", "tune", "--format=json", script, **pipes) as process:
        told = ""
        while (line := process.stderr.readline()) and "profiling a short run with" not in line:
            told += line
        assert line, told + process.stdout.read()
        children = processes.wait_for(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGINT)
        result = json.load(process.stdout)
        assert process.wait() == 130 and not any(child.is_running() for child in children)
    fixes = [{"id": "turn_off", "value": "anomaly detection"}]
    [trial] = [trial for trial in result["trials"] if trial["fixes"] == fixes]
    assert trial["verdict"] == "faster" and 1 < trial["interval"][0] < trial["speedup"] < trial["interval"][1]
    assert fixes[0] in result["best"]["fixes"] and result["step_s"] > 0.1 and result["stopped"]
    assert "timing the baseline, run 2; about " in told


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--steps", "0", "fails.py"], "expected a number of 1 or more"),
        (["tune", "missing.py"], "there is no script missing.py"),
        (["tune", "--folder", "s3://bucket", "fails.py"], "must be a local folder"),
        (["tune", "--folder", "fails.py", "fails.py"], "fails.py"),
        (["tune", "fails.py"], "the script cannot be tuned: ZeroDivisionError: division by zero (see "),
        (["tune", "empty.py"], "it took 0 steps of training"),
    ],
)
def test_bad_input(loopprof, arguments, message):
    Path("fails.py").write_text("1 / 0")
    Path("empty.py").touch()
    status, out, err = loopprof(*arguments)
    assert (status, out) == (2, "") and message in err.splitlines()[-1]


def test_a_run_that_hangs_is_stopped_with_its_children():
    from composer_loopprof.auto.short.plan import Plan
    from composer_loopprof.tuning.short_run import ShortRun

    with ShortRun(["/bin/sh", "-c", "sleep 600 & wait"], {"PATH": "/bin:/usr/bin"}, Plan(1, False)) as run:
        [child] = processes.wait_for(psutil.Process(run.process.pid).children)
        assert run.wait(limit_s=0.1) is None
    assert processes.has_ended(child.pid) and processes.has_ended(run.process.pid)
