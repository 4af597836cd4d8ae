"""One job is one run, however it is restarted and whatever its nodes' clocks say."""

import os
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from composer_loopprof import load
from composer_loopprof.analysis.status import statuses
from composer_loopprof.store import frames
from composer_loopprof.store.folder import RunFolder
from composer_loopprof.store.schema import Chunk, Header
from tests.support.processes import python, wait_for


def attempt(rank, started, **changes):
    facts = {"run_name": "job", "host": "test", "world_size": 2, "node": "far", "pid": 1, "launch": "a"}
    header = Header(rank=rank, started=started, resumed=False, machine={}, span_cost_s=0, **facts | changes)
    path = Path(f"run/loopprof/rank{rank:05d}-{started}.record")
    path.parent.mkdir(parents=True, exist_ok=True)
    frames.create(path, Chunk(header=header))
    return path


def grouping():
    """The start times in each launch of each run."""
    return [[[a.header.started for a in launch] for launch in run.launches] for run in RunFolder("run").runs]


def test_launches_that_are_closer_than_the_nodes_clocks():
    for rank, started in [(0, 0), (0, 30), (1, 600), (1, 630)]:
        attempt(rank, started)
    assert grouping() == [[[0, 600]], [[30, 630]]]


def test_a_launch_that_lost_a_rank_before_its_first_step():
    for rank, started in [(0, 0), (1, 100), (0, 101)]:
        attempt(rank, started)
    assert grouping() == [[[0]], [[100, 101]]]


@pytest.mark.parametrize(
    ("first", "second", "runs"),
    [
        ({"slurm 7": 0}, {"slurm 7": 1}, 1),
        ({"slurm 7": 0, "torchrun a": 50}, {"slurm 7": 1, "torchrun b": 60}, 1),
        ({"slurm 7": 0, "torchrun a": 50}, {"slurm 7": 0, "torchrun a": 60}, 1),
        ({"slurm 7": 0, "torchrun a": 50}, {"slurm 7": 0, "torchrun b": 60}, 2),
        ({"torchrun a": 50}, {"torchrun a": 50}, 2),  # a script's second trainer
        ({}, {}, 2),
    ],
)
def test_only_a_restart_continues_a_run_without_a_checkpoint(first, second, runs):
    attempt(0, 0, starts=first)
    attempt(0, 100, starts=second)
    assert len(grouping()) == runs


@pytest.mark.parametrize("skew_s", [-600, 600])
@pytest.mark.parametrize(("age_s", "state"), [(0, "running"), (30, "silent"), (90, "gone")])
def test_the_readers_clock_does_not_change_a_ranks_state(monkeypatch, skew_s, age_s, state):
    now = time.time()
    os.utime(attempt(0, 0), (now - age_s, now - age_s))
    monkeypatch.setattr(time, "time", lambda: now + skew_s)
    assert [rank.state for rank in statuses(RunFolder("run").run().launches[-1])] == [state]


_WORKER = """
import os, sys, time
from pathlib import Path
from composer_loopprof import Profiler

was_restarted = Path("restart").exists()
with Profiler(folder="run", trace_streams=[], torch_prof=False) as profiler:
    for _ in profiler.iterate(range(5)):
        pass
Path("done" + os.environ["RANK"]).touch()
while not was_restarted:
    if os.environ["RANK"] == "1" and Path("restart").exists():
        sys.exit(1)
    time.sleep(0.05)
"""


def test_two_torchrun_agents_of_which_one_restarts(loopprof):
    """Only the agent whose worker failed counts the restart. The job has no checkpoint."""
    Path("worker.py").write_text(_WORKER)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    with ExitStack() as stack:
        agents = []
        for address in ("127.0.0.1", "localhost"):
            command = ("-m", "torch.distributed.run", *options, f"--local-addr={address}", "worker.py")
            agents.append(stack.enter_context(python(*command, env={"TMPDIR": os.getcwd()})))
            stack.callback(agents[-1].wait)
            stack.callback(agents[-1].terminate)  # a killed agent would leave its worker behind
        wait_for(lambda: Path("done0").exists() and Path("done1").exists())
        Path("restart").touch()
        assert [agent.wait(180) for agent in agents] == [0, 0]
    report = load("run").to_dict()
    assert (report["run"]["ranks"], report["run"]["attempts"], report["other_runs"]) == ([0, 1], 2, [])
    assert "No record of" not in loopprof("status", "run")[1]
