"""The package as users get it: installed in a new environment, and run far from the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from tests.test_docker import copy_image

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
def wheel(tmp_path_factory):
    """It is built from the files that the Dockerfile copies, which must be enough."""
    source = copy_image(tmp_path_factory.mktemp("image")) / "src"
    run(*UV, "build", "--wheel", cwd=source)
    (path,) = source.glob("dist/*.whl")
    return path


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    package = (path for path in (ROOT / "composer_loopprof").rglob("*") if path.is_file())
    expected = {path.relative_to(ROOT).as_posix() for path in package if path.suffix != ".pyc"}
    assert {".css", ".js", ".typed"} <= {Path(name).suffix for name in expected}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_it_trains_with_the_extra_and_reports_without(wheel, tmp_path_factory, monkeypatch):
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    venv = tmp_path_factory.mktemp("venv")
    python, loopprof, url = venv / "bin/python", venv / "bin/loopprof", wheel.as_uri()
    install = (*UV, "pip", "install", "--exact", "--python", python, "-c", ROOT / "constraints.txt")
    run(*UV, "venv", "--python", sys.executable, venv)
    shutil.copy(ROOT / "yamls/quickstart.yaml", ".")

    run(*install, f"composer_loopprof[composer] @ {url}")
    few_steps = ("max_duration=1ep", "train_subset_num_batches=10", "eval_subset_num_batches=1")
    assert "loopprof report runs/quickstart" in run(loopprof, "train", "quickstart.yaml", *few_steps).stderr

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
    assert "plain.py:8" in run(loopprof, "run", "--folder", "plain", "plain.py").stderr
    findings = json.loads(run(loopprof, "report", "plain", "--format=json").stdout)["findings"]
    assert [row["where"]["line"] for row in findings if row["kind"] == "slow_code"] == [8]
