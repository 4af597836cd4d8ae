"""The account of a real job that is killed twice, and resumes from its checkpoints."""

import time

from pytest import approx

from composer_loopprof import load
from tests.support.warm import having_imported

STEP_S = 0.05
JOB = f"""
import atexit, os, signal, sys, time
atexit.register(lambda: print(time.time()))
from composer import Trainer
from composer_loopprof import Profiler
from tests.support.composer_job import At, Model, loader

def step(state):
    if state.timestamp.batch == int(sys.argv[1]):
        profiler.summary()  # writes the record, of which a kill else loses the last seconds
        print(time.time(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep({STEP_S})

profiler = Profiler(folder="run", trace_streams=[], quiet=True)
Trainer(
    model=Model(), train_dataloader=loader(60), max_duration="50ba", progress_bar=False, run_name="job",
    callbacks=At("batch_start", step), save_folder="saved", save_interval="20ba", autoresume=True,
    profiler=profiler,
).fit()
"""


def test_two_kills_have_their_repeated_steps_and_downtime():
    lives = []
    with having_imported("tests.support.composer_job", "composer_loopprof.profiler") as run:
        run("")  # waits for the imports
        for killed_at in (32, 48, -1):
            began = time.time()
            job = run(JOB, killed_at)
            assert job.returncode == (-9 if killed_at > 0 else 0), job.stderr
            lives.append((began, float(job.stdout)))
            time.sleep(killed_at > 0)
    report = load("run").to_dict()
    wall_s, parts = report["lifetime"]["wall_s"], report["lifetime"]["parts"]
    assert wall_s == approx(lives[-1][1] - lives[0][0], abs=0.4) == sum(parts.values())
    downtime_s = lives[1][0] - lives[0][1] + lives[2][0] - lives[1][1]
    assert parts["downtime"] == approx(downtime_s, abs=0.4)
    assert parts["repeated"] >= 20 * STEP_S and parts["steps"] >= 50 * STEP_S
    (lost,) = (finding for finding in report["findings"] if finding["kind"] == "lost_work")
    assert "20 repeated steps" in lost["evidence"] and "checkpoint interval" in lost["advice"]
