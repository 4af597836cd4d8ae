"""The sampler and the traces agree on which code is the user's."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from composer_loopprof import load
from composer_loopprof.traces.pieces import read_tree
from composer_loopprof.whose_code import is_users_file, package_of
from tests.support.cuda_trace import CudaTrace
from tests.support.traces import trace_paths


def where_of_a_sync_in(file):
    trace = CudaTrace()
    for _ in trace.steps(3):
        trace.launch(20_000)
        with trace.frame("train.py(9): log"), trace.frame(f"{file}(480): update"):
            trace.item()
        for _ in range(200):
            trace.launch(12, host=100)
    findings = load(trace.write()).to_dict()["findings"]
    [where] = [finding["where"] for finding in findings if finding["kind"] == "host_sync"]
    return where["file"], where["line"]


@pytest.mark.parametrize(
    "file",
    [
        "torchmetrics/metric.py",
        "transformers/trainer.py",
        "tqdm/std.py",
        "lightning/pytorch/core/module.py",
        "logging/__init__.py",
        "torch\\_tensor.py",
        "/env/lib/python3.7/site-packages/anything/core.py",
        "/env/lib/python3.7/multiprocessing/queues.py",
        "/src/checkout/composer/trainer/trainer.py",
    ],
)
def test_a_sync_inside_a_library_is_blamed_on_the_users_line(file):
    assert where_of_a_sync_in(file) == ("train.py", 9)


@pytest.mark.parametrize(
    "file", ["lightning/module.py", "/home/me/lightning/module.py", "src/torch/layers.py", "datasets/coco.py"]
)
def test_a_users_folder_may_have_a_librarys_name(file):
    assert where_of_a_sync_in(file) == (file, 480)


@pytest.mark.parametrize(
    "name", ["torchmetrics.metric", "tqdm.std", "json.decoder", "composer_loopprof.text"]
)
def test_an_installed_module_is_a_library_in_the_job_and_in_its_trace(name):
    file = importlib.import_module(name).__file__
    assert package_of(file, name) == name.partition(".")[0]
    assert not is_users_file(file) and not is_users_file(f"{name.replace('.', '/')}.py")


def test_the_sampler_tells_a_users_folder_from_a_checkout_of_lightning():
    assert package_of("/home/me/lightning/module.py", "lightning.module") == ""
    assert package_of("/src/lightning/pytorch/trainer.py", "lightning.pytorch.trainer") == "lightning"


JOB = """
import sys, torch
sys.path.append(sys.path[0] + "/site-packages")
import rare_library, timm.mine
from composer_loopprof import Profiler, cyclic_schedule

def step(batch):
    rare_library.log(batch)
    timm.mine.act(batch)

with Profiler(cyclic_schedule(), folder="run", quiet=True, torch_prof_with_stack=True) as profiler:
    for batch in profiler.iterate([torch.ones(1)] * 6):
        step(batch)
"""


def test_our_own_traces_go_by_what_the_job_had_installed_whatever_its_name():
    files = {
        "train.py": JOB,
        "site-packages/rare_library.py": "def log(value): return value.item()",
        "timm/__init__.py": "",
        "timm/mine.py": "def act(value): return value.tanh()",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    subprocess.run([sys.executable, "train.py"], check=True)
    lines = {call.name: call.line for call in read_tree(str(trace_paths("run")[0])).calls}
    assert (lines["aten::item"], lines["aten::tanh"]) == ("train.py(7): step", "timm/mine.py(1): act")
