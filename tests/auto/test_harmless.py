"""Scripts that look at their own objects. Each must print and exit as it does without `loopprof run`."""

import subprocess
from pathlib import Path

import pytest

from composer_loopprof import load

from ..hosts.test_run import loopprof_run, steps, write
from ..support import processes
from .support import SCRIPTS

HEAD = """import copy, dataclasses, gc, inspect, os, pickle, sys, threading, weakref
import cloudpickle
from parts import *

class Model(Net):
    during = staticmethod(lambda: None)

    def loss(self, x, scale=1.0):
        hidden = self.first(x)
        self.during()
        return scale * self.last(hidden).sum()

    def forward(self, x):
        return self.loss(x)

model, optimizer = model_and_optimizer(Model)

def train(call=model, batches=None):
    for x in batches or loader(12):
        update(optimizer, call(x))

def hooks():
    return [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules()]
"""
CASES = {
    "Ctrl-C in a model": """
def interrupt():
    raise KeyboardInterrupt
train()
Model.during = staticmethod(interrupt)
try:
    train()
except KeyboardInterrupt:
    print(hooks(), len(pickle.dumps(model.last)))
""",
    "another thread's copy": """
def copy_aside():
    aside = threading.Thread(target=lambda: print(hooks(), len(pickle.dumps(copy.deepcopy(model).first))))
    aside.start()
    aside.join()
Model.during = staticmethod(copy_aside)
train()
""",
    "a method": """
train(model.loss)
print(inspect.getfullargspec(model.loss).args, Model.loss.__code__.co_name)
print(b"loopprof" in cloudpickle.dumps(model))
""",
    "a compiled function": """
compiled = torch.compile(lambda x: x.sin().sum(), backend="eager")
train(lambda x: compiled(model(x)))
print(inspect.signature(compiled))
""",
    "a frozen exception": """
@dataclasses.dataclass(frozen=True)
class BadSample(Exception):
    index: int
def refuse(self, index):
    raise BadSample(index)
train()
Rows.__getitem__ = refuse
try:
    train()
except BadSample as error:
    print(len(inspect.getinnerframes(error.__traceback__)))
""",
    "a mask's storage": """
masks = [torch.ones(2, 4) for _ in range(4)]
batches = [{"input_ids": torch.ones(2, 4), "attention_mask": mask} for mask in masks]
train(lambda batch: model(batch["input_ids"]), DataLoader(batches, batch_size=None))
print([mask.resize_(8, 8).shape for mask in masks])
""",
    "dropped models and batches": """
gc.disable()
for trial in range(8):
    model, optimizer = model_and_optimizer(Model)
    first = weakref.ref(next(iter(loader(1))))
    print(first() is None)
    train(model.loss, loader(3))
    dropped = weakref.ref(model)
    del model, optimizer
    print(trial == 0 or dropped() is None)
""",
    "a deep recursion": """
class Deep(nn.Module):
    def forward(self, x, depth=(sys.getrecursionlimit() - len(inspect.stack()) - 60) // 4):
        return self(x, depth - 1) if depth else x
Model.last = Deep()
train()
print("done")
""",
}


@pytest.mark.parametrize("case", CASES)
def test_nothing_of_ours_shows(server, case):
    Path("job.py").write_text(HEAD + CASES[case])
    alone = server.run("job.py")
    assert alone.status == 0 and alone.out, alone.err
    watched = server.run("job.py", settings=["schedule={warmup: 1, active: 3, repeat: 0}"])
    assert watched[:2] == alone[:2] and "loopprof:" not in watched.err, watched.err
    assert steps("run")["train"] >= 4


def as_without_us(script, *options):
    environment = {"PYTHONPATH": str(SCRIPTS)}
    with processes.python(script, env=environment, stdout=subprocess.PIPE, text=True) as alone:
        expected = alone.communicate()[0]
    status, out, err = loopprof_run(*options, script, env=environment)
    assert (status, out) == (alone.returncode, expected) and status == 0 and "loopprof:" not in err, err


def test_the_projects_files_and_its_directory_stay_its_own():
    for name in ("resource", "msgspec"):
        write(f"{name}.py", f"print('{name} of the project')")
    script = """
import tempfile
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    train()
    os.chdir("/")
import msgspec, resource
"""
    as_without_us(write("job.py", HEAD + script), "--set", "folder=runs/a")
    assert steps("runs/a") == {"train": 12} and load("runs/a").to_dict()["state"] == "finished"


def test_gevent_leaves_the_job_its_signals():
    script = """
import signal
train()
print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    as_without_us(write("job.py", f"from gevent import monkey\nmonkey.patch_all()\n{HEAD}{script}"))
    assert steps("loopprof_run") == {"train": 12}
