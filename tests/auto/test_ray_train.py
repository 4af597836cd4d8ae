"""A training function that is sent to a process which inherited nothing, as on a Ray cluster."""

import os
from pathlib import Path

import cloudpickle
import pytest

from composer_loopprof import load
from composer_loopprof.auto.ray_train import profiled
from composer_loopprof.auto.script import Launch

# As in Ray, a thread runs the function and catches its error, and the process is then killed.
WORKER = """
import os, pickle, sys, threading, traceback
if sys.argv[1:]:
    sys.modules["composer_loopprof.auto.script"] = None

def work():
    try:
        print(pickle.loads(open("function", "rb").read())({"steps": 6}), flush=True)
    except Exception:
        traceback.print_exc()

thread = threading.Thread(target=work)
thread.start()
thread.join()
os._exit(0)
"""


def send(fails_at=None):
    def train(config):
        import torch

        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(config["steps"], 4))):
            model(x).sum().backward()
            optimizer.step()
            if step == fails_at:
                raise ArithmeticError
        return "trained"

    launch = Launch(-1, False, "nothing", None, ["profiler.folder=run"], os.getcwd(), "run", "command")
    Path("function").write_bytes(cloudpickle.dumps(profiled(train, list(launch))))


@pytest.mark.parametrize(("fails_at", "state", "steps"), [(None, "finished", 6), (3, "failed", 4)])
def test_the_record_is_whole_when_the_function_ends(warm_python, fails_at, state, steps):
    send(fails_at)
    worker = warm_python(WORKER)
    assert ("trained" in worker.stdout) == (fails_at is None) and "composer_loopprof/" not in worker.stderr
    report = load("run").to_dict()
    assert (report["state"], report["streams"]["train"]["steps"]) == (state, steps)


def test_a_worker_that_lacks_the_profiler_trains_and_says_so(warm_python):
    send()
    worker = warm_python(WORKER, "lacks")
    assert worker.stdout == "trained\n" and "this worker is not profiled" in worker.stderr
