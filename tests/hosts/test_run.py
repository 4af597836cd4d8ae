"""`loopprof run`, in processes of its own: the command becomes the script."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from composer_loopprof import load

from ..support import processes
from .jobs import HAS_TORCHSCRIPT, TRAINERS

TIMED_ONLY = "profiler:\n  folder: run\n  trace_streams: []\n"


def loopprof_run(*arguments, launcher=(), **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with processes.python(
        *launcher, "-m", "composer_loopprof", "run", *arguments, **pipes, **options
    ) as process:
        out, err = process.communicate()
        return process.returncode, out, err


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def steps(folder, **which):
    return {name: stream["steps"] for name, stream in load(folder, **which).to_dict()["streams"].items()}


@pytest.mark.parametrize("program", [["job/train.py"], ["-m", "job.train"]])
def test_the_script_sees_what_it_would_under_python(program, tmp_path):
    write("site/sitecustomize.py", "MINE = True")
    script = """if True:
        import json, sys, sitecustomize
        light = "torch" not in sys.modules
        print(json.dumps([sys.argv, sys.path, __name__, __file__, sitecustomize.MINE, light]))
        sys.exit(7)
    """
    write("job/train.py", script)
    arguments = [*program, "--config", "its own", "-m", "--", "-h"]
    (temporary := tmp_path / "temporary").mkdir()
    environment = {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(temporary)}
    with processes.python(*arguments, env=environment, stdout=subprocess.PIPE) as alone:
        expected = json.load(alone.stdout)
    status, out, err = loopprof_run(*arguments, env=environment)
    assert (status, json.loads(out)) == (7, expected)
    assert err == "" and load("loopprof_run").to_dict()["error"]["where"]["line"] == 5
    assert not list(temporary.iterdir())


def test_errors_and_signals_are_the_scripts():
    status, _, err = loopprof_run(write("fails.py", "1 / 0"))
    assert status == 1 and "ZeroDivisionError" in err and "composer_loopprof/" not in err
    status, _, _ = loopprof_run(write("ends.py", "import os; os.kill(os.getpid(), 15)"), env={"TMPDIR": "."})
    assert status == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script to run"),
        (["-m"], "name the module to run"),
        (["missing.py"], "there is no script missing.py"),
        (["--config", "missing.yaml", "script.py"], "missing.yaml"),
        (["--set", "foldr=run", "script.py"], "did you mean `folder`"),
        (["--set", "quiet", "script.py"], "expected dotted.key=value"),
        (["--folder", "{rnk}", "script.py"], "rnk"),
        (["--folder", "", "script.py"], "folder"),
        (["--config", "typo.yaml", "script.py"], "did you mean `folder`"),
    ],
)
def test_bad_input(loopprof, monkeypatch, arguments, message):
    monkeypatch.delattr("os.execve")  # or a missed error would end the test run
    write("script.py", "")
    write("typo.yaml", "profiler:\n  foldr: run\n")
    status, out, err = loopprof("run", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_a_plain_folder_starts_the_script_without_importing_torch():
    script = write("script.py", "print('ran')")
    _, out, imports = loopprof_run("--folder", "runs/mine", script, launcher=["-X", "importtime"])
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert out == "ran\n" and "composer_loopprof.auto.script" in names and "torch" not in names


def test_an_empty_block_turns_profiling_off(loopprof, monkeypatch):
    started = []
    monkeypatch.setattr("os.execve", lambda *arguments: started.append(arguments) or sys.exit(0))
    loopprof("run", "--config", write("off.yaml", "profiler:\n"), write("script.py", ""))
    ((_, command, environment),) = started
    assert command[-1] == "script.py" and "LOOPPROF_RUN" not in environment


def test_every_kind_of_trainer_is_found():
    hosts = [host for host in TRAINERS if host != "fastai" or HAS_TORCHSCRIPT]
    script = f"""if True:
        import importlib
        for host in {hosts}:
            importlib.import_module("tests.hosts.jobs." + host).Job(lambda place: None).run()
        from tests.hosts.jobs import lightning
        lightning.Job(print, strategy="ddp_spawn", devices=2)
    """
    status, _, err = loopprof_run("--config", write("c.yaml", TIMED_ONLY), write("all.py", script))
    assert status == 0, err
    fastais = {"valid": 4} if "fastai" in hosts else {}
    assert steps("run") == {"train": len(hosts) * 12, "eval": 3 * 4, "val": 2 * 4, **fastais}
    (said,) = [line for line in err.splitlines() if line.startswith("loopprof:")]
    assert "this Trainer is not profiled: a spawn strategy" in said
