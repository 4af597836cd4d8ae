"""Loops in threads, with many updates, or with rollouts. The times are those of test_shapes.py."""

from pathlib import Path

import pytest
import torch

from composer_loopprof import load

from ..hosts.test_run import loopprof_run, write
from .support import SCRIPTS, planted, streams
from .test_shapes import TIMED_ONLY, evaluation, training


def updates(count, **changes):
    """Twelve steps that have so many updates in all, and the script's last 5,000 seconds."""
    return 12, training(count, **{"data": 0, "other": 5000} | changes)[1]


def rollouts(steps, calls, **phases):
    return steps, {"forward": 200 * calls, **phases}


KINDS = {
    "in_a_thread built_there": {"train": training()},
    "in_a_thread looked_at": {"train": training()},
    "in_a_thread one_after_another": {"train": training()},
    "in_a_thread pool": {"train": training()},
    "many_updates groups": {"train": training(optimizer=2 * 4800)},
    "many_updates in_backward": {"train": training(optimizer=4 * 4800)},
    "many_updates on_autograds_thread": {"train": training(backward=3600 + 4 * 4800, optimizer=0)},
    "rates delayed": {"train": updates(24)},
    "rates delayed_first": {"train": updates(16, data=1200)},
    "rates nested": {"train": updates(48, data=3600)},
    "rates regularized": {"train": updates(27)},
    "rates ensemble": {"train": updates(24)},
    "rates one_after_the_other": {"train": updates(12)},
    "rates once_an_epoch": {"train": updates(12, data=1000)},
    "reinforcement on_policy": {"train": training(data=0), "rollout": rollouts(3, 18, other=7500)},
    "reinforcement without_names": {"train": training(data=0), "rollout": rollouts(3, 18)},
    "reinforcement off_policy": {
        "train": training(data=0, forward=3 * 2400),
        "rollout": rollouts(12, 15, other=7500),
    },
    "reinforcement evaluated": {
        "train": training(data=0),
        "rollout": rollouts(3, 15, other=7500),
        "eval": evaluation(10, data=0, other=5000),
    },
    "reinforcement episodes": {
        "train": training(data=0),
        "rollout": rollouts(12, 24, other=12000),
        "eval": evaluation(2, data=0, other=1000),
    },
    "reinforcement policy_gradient": {
        "train": training(data=0, forward=0, backward=2 * 3600),
        "rollout": rollouts(12, 24, other=12000),
    },
    "reinforcement actor_critic": {
        "train": training(data=0, forward=0, backward=4 * 3600),
        "rollout": rollouts(12, 72, other=12000),
    },
    "reinforcement online": {
        "train": training(data=0, forward=0),
        "rollout": rollouts(12, 12, other=6000),
    },
    "reinforcement autoencoder": {"train": training(data=0)},
    "reinforcement answers": {"train": training(data=0), "rollout": rollouts(12, 36, data=1200, other=6000)},
    "reinforcement two_views": {"train": training(data=0, forward=3 * 2400), "eval": evaluation(6, data=0)},
    "around_the_loop set_up": {"train": training()},
    "around_the_loop built_from_the_first_batch": {"train": training()},
    "around_the_loop other_queue": {"train": training(other=1200)},
    "around_the_loop two_queues": {"train": training(data=1400)},
    "around_the_loop saves ahead": {"train": training(checkpoint=1000), "eval": evaluation(6)},
    "around_the_loop saves cut_short": {"train": training(checkpoint=1000), "eval": evaluation(6)},
}


def run(server, kind, settings=TIMED_ONLY):
    name, *arguments = kind.split()
    return server.run(SCRIPTS / f"{name}.py", *arguments, settings=settings)


@pytest.mark.parametrize("kind", KINDS)
def test_steps_and_phases_are_exact_and_nothing_changes(server, kind):
    alone, watched = run(server, kind, settings=None), run(server, kind)
    assert alone.status == 0, alone.err
    assert watched == alone
    report = load("run").to_dict()
    assert {name: (one["steps"], planted(one)) for name, one in report["streams"].items()} == KINDS[kind]
    assert (report["state"], report["other_runs"]) == ("finished", [])


def test_the_report_names_the_loop_whose_iteration_is_a_step(server):
    run(server, "rates delayed")
    train = streams()["train"]
    line = (SCRIPTS / "rates.py").read_text().splitlines().index("def delayed():") + 2
    assert f"one iteration of the loop at rates.py:{line}," in train["step_definition"]
    assert "profiler.step()" in train["step_definition"]
    assert train["step"]["max_s"] == pytest.approx(2700, rel=0.01)  # without the script's last lines


@pytest.mark.parametrize("kind", ["on_policy", "without_names", "off_policy", "answers"])
def test_a_rollout_is_no_finding_and_counts_as_training(server, kind):
    outcome = run(server, f"reinforcement {kind}", settings=[])
    summary = load("run")
    report = summary.to_dict()
    assert {found["kind"] for found in report["findings"]} <= {"cpu_starved"} and report["warnings"] == []
    assert report["lifetime"]["parts"]["evaluation"] == 0
    assert [trace["stream"] for trace in report["traces"]] == ["train"]
    rollout = planted(report["streams"]["rollout"])
    split = f"The model takes {rollout['forward'] / sum(rollout.values()):.0%} of the rollouts"
    for text in (outcome.err, str(summary)):
        assert split in text and "assumed to feed that" in " ".join(text.split())


EXPLORES = """import time
del time.spend  # the samples need real time
from parts import *
policy, optimizer = model_and_optimizer()
class Environment:
    def step(self, action):
        time.sleep(0.01)
env = Environment()
for turn in range(150):
    env.step(policy(torch.ones(4)) if turn % 3 else None)
    update(optimizer, policy(torch.ones(4)).sum())
"""


def test_the_environments_line_is_named_and_is_no_finding_even_outside_rollouts(server):
    Path("job.py").write_text(EXPLORES)
    outcome = server.run("job.py", settings=["trace_streams=[]"])
    report = load("run").to_dict()
    assert {name: one["steps"] for name, one in report["streams"].items()} == {"train": 150, "rollout": 100}
    assert "The largest lines of the rest are job.py:7 in step" in " ".join(outcome.err.split())
    assert [found for found in report["findings"] if found["where"] and found["where"]["line"] == 7] == []


IN_THREADS = """import threading
from parts import *

def train(each_step=lambda step: None):
    model, optimizer = model_and_optimizer()
    for step, x in enumerate(loader(12)):
        update(optimizer, model(x).sum())
        each_step(step)

def in_a_thread(*arguments):
    thread = threading.Thread(target=train, args=arguments)
    thread.start()
    thread.join()
"""


def test_an_error_in_the_loops_thread_fails_the_run(server):
    Path("job.py").write_text(IN_THREADS + "in_a_thread(lambda step: 1 / (3 - step))")
    assert server.run("job.py", settings=TIMED_ONLY) == server.run("job.py")
    report = load("run").to_dict()
    assert report["state"] == "failed"
    assert (report["error"]["type"], report["error"]["step"]) == ("ZeroDivisionError", 4)


def test_a_second_thread_that_trains_is_said_to_be_left_out(server):
    Path("job.py").write_text(IN_THREADS + "train(lambda step: step == 5 and in_a_thread())")
    assert server.run("job.py", settings=TIMED_ONLY).status == 0
    report = load("run").to_dict()
    assert report["streams"]["train"]["steps"] == 12
    assert any("more than one thread trains" in warning for warning in report["warnings"])


def test_a_daemon_thread_may_be_in_a_trace_when_the_script_ends():
    ending = """
reached = threading.Event()
wait = lambda step: step == 2 and (reached.set(), threading.Event().wait())
threading.Thread(target=train, args=(wait,), daemon=True).start()
reached.wait()
"""
    script = write("job.py", IN_THREADS + ending)
    options = ("--set", "schedule={warmup: 1, active: 5}")
    status, _, err = loopprof_run(*options, script, env={"PYTHONPATH": str(SCRIPTS)})
    assert status == 0, err
    assert streams("loopprof_run")["train"]["steps"] == 3


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "ScheduleInterleavedZeroBubble"])
def test_a_pipeline_counts_each_sample_once_and_has_its_waits_in_the_passes(server, schedule):
    if "Interleaved" in schedule and torch.__version__ < "2.8":
        pytest.skip("on gloo, this torch waits for only one of a stage's transfers, and hangs")
    outcome = run(server, f"pipeline {schedule}")
    assert outcome.status == 0 and "loopprof" not in outcome.err, outcome.err
    for rank in range(3):
        train = streams(rank=rank)["train"]
        assert train["steps"] == 6 and set(planted(train)) == {"forward", "backward", "optimizer"}
        samples_per_s = train["throughput"]["samples_per_s"]
        assert samples_per_s * train["step_s"] == pytest.approx(32, rel=0.01)
        (waits,) = train["markers"]
        assert (waits["name"], waits["count"]) == ("pipeline wait", 6) and waits["total_s"] > 0
