"""The package as users get it: installed in a new environment, and run far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT

UV = (sys.executable, "-m", "uv", "--quiet")
PLAIN_SCRIPT = """import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.ones(60, 4)):
    model(batch).sum().backward()
    optimizer.step()
    ranks = sorted(range(200_000), key=str)
"""


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    # Without GIT_DIR and its kin, which under a hook would point git at the real repository.
    env = {"PATH": os.environ["PATH"]}
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "The working tree"]):
        run(*git, *command, cwd=folder, env=env)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(*UV, "build", "--wheel", cwd=repository)
    (path,) = repository.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Each environment is made anew in one place, so that torch is byte-compiled only once."""
    return tmp_path_factory.mktemp("home")


def test_the_wheel_holds_the_whole_package_and_nothing_else(repository, wheel):
    package = (path for path in (repository / "composer_loopprof").rglob("*") if path.is_file())
    expected = {path.relative_to(repository).as_posix() for path in package}
    assert {".css", ".js", ".typed"} <= {Path(name).suffix for name in expected}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_with_the_extra_and_reports_without(source, repository, wheel, home, monkeypatch):
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(home / "bytecode"))
    python, loopprof = home / "venv/bin/python", home / "venv/bin/loopprof"
    url = wheel.as_uri() if source == "wheel" else f"git+{repository.as_uri()}"
    install = (*UV, "pip", "install", "--exact", "--python", python, "-c", ROOT / "constraints.txt")
    run(*UV, "venv", "--clear", "--python", sys.executable, home / "venv")
    shutil.copy(ROOT / "yamls/quickstart.yaml", ".")

    run(*install, f"composer_loopprof[composer] @ {url}")
    few_steps = ("max_duration=1ep", "train_subset_num_batches=10", "eval_subset_num_batches=1")
    assert "loopprof report runs/quickstart" in run(loopprof, "train", "quickstart.yaml", *few_steps).stdout

    run(*install, f"composer_loopprof @ {url}")  # --exact takes Composer and all that it brought away
    code = "from composer_loopprof import *; print(Profiler.from_yaml('quickstart.yaml').schedule.skip_first)"
    assert run(python, "-c", code).stdout == "5\n"
    report = json.loads(run(loopprof, "report", "runs/quickstart", "--format=json").stdout)
    assert report["streams"]["train"]["steps"] == 10
    assert [trace["steps"] for trace in report["traces"]] == [[6, 7, 8, 9]]
    assert "</html>" in run(loopprof, "report", "runs/quickstart", "--format=html").stdout
    (line,) = run(loopprof, "train", "quickstart.yaml", status=2).stderr.splitlines()
    assert "composer_loopprof[composer]" in line

    Path("plain.py").write_text(PLAIN_SCRIPT)
    assert "plain.py:8" in run(loopprof, "run", "--folder", "plain", "plain.py").stdout
    findings = json.loads(run(loopprof, "report", "plain", "--format=json").stdout)["findings"]
    assert [row["where"]["line"] for row in findings if row["kind"] == "slow_code"] == [8]
