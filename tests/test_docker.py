"""docker/ without an engine: its files agree with the project, and their steps run outside a container."""

import json
import re
import shlex
import shutil
import sys
from importlib.metadata import metadata
from pathlib import Path

import pytest
import yaml

from composer_loopprof import load
from tests.support.processes import ROOT, TensorBoard, python, wait_for

dockerfile_parse = pytest.importorskip("dockerfile_parse")

COMPOSE = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())
CUDA_COMPOSE = yaml.safe_load((ROOT / "docker/compose.cuda.yaml").read_text())


def dockerfile(**build_arguments):
    return dockerfile_parse.DockerfileParser(str(ROOT / "docker"), build_args=build_arguments)


def steps(*instructions):
    found = dockerfile().structure
    return [(step["instruction"], step["value"]) for step in found if step["instruction"] in instructions]


def values(instruction):
    return [value for _, value in steps(instruction)]


def copy_image(root):
    """Copies what the Dockerfile does, into a folder that stands for /."""
    for instruction, value in steps("WORKDIR", "COPY"):
        if instruction == "WORKDIR":
            folder = root / value.lstrip("/")
            folder.mkdir()
        else:
            *sources, destination = value.split()
            for source in sources:
                copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                copy(ROOT / source, folder / destination)
    return root


def test_the_cuda_base_has_the_pinned_torch():
    torch = re.search(r"^torch==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    for service in CUDA_COMPOSE["services"].values():
        # With any other torch in the base, pip would download a second one.
        assert dockerfile(**service["build"]["args"]).baseimage.startswith(f"pytorch/pytorch:{torch}-cuda")


def test_the_build_context_is_exactly_what_is_copied():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    copied = {source for value in values("COPY") for source in value.split()[:-1]}
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied


def test_the_image_installs_the_extra_at_the_pinned_versions(tmp_path):
    *_, constraints, requirement = shlex.split(values("RUN")[0])
    assert (copy_image(tmp_path) / "src" / constraints).is_file()
    assert requirement.strip(".[]") in metadata("composer_loopprof").get_all("Provides-Extra")


def test_one_service_trains_and_the_other_shows_the_traces(tmp_path, loopprof, monkeypatch, caplog):
    pytest.importorskip("composer")
    monkeypatch.chdir(copy_image(tmp_path) / "job")
    program, *arguments = json.loads(dockerfile().cmd)
    assert program == "loopprof"
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command changes it, and the log's level
    caplog.set_level("INFO", "composer_loopprof")
    assert loopprof(*arguments, "max_duration=8ba", "model.width=16", "eval_dataloader=null")[0] == 0
    (trace,) = load("runs/quickstart").to_dict()["traces"]

    program, *arguments = COMPOSE["services"]["tensorboard"]["command"]
    assert (program, dockerfile().envs["NO_GCE_CHECK"]) == ("tensorboard", "true")
    here = [argument for argument in arguments if not argument.startswith(("--host", "--port"))]
    command = ("-m", "tensorboard.main", *here, "--host=127.0.0.1", "--port=0")
    with open("log", "w") as log, python(*command, env=dockerfile().envs, stderr=log):
        url = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", Path("log").read_text()))[0]
        runs = wait_for(lambda: TensorBoard(url).get("data/plugin/pytorch_profiler/runs")["runs"])
    assert [Path(run).name for run in runs] == [Path(trace["path"]).parent.name]
