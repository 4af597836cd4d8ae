"""stable-baselines3 under `loopprof run`."""

from pathlib import Path

import pytest

from composer_loopprof import load

from ..support.processes import run_python

JOB = Path(__file__).with_name("jobs") / "baselines.py"


# Each of the two evaluations falls into a rollout, and cuts it in two.
@pytest.mark.parametrize(
    ("algorithm", "updates", "rollouts"),
    [("PPO", 8 * 4 * 8, 8 + 2), ("DQN", 300, 300 + 2), ("SAC", 150, 150)],
)
def test_updates_rollouts_and_evaluations_are_told_apart(algorithm, updates, rollouts):
    job = run_python("-m", "composer_loopprof", "run", "--folder", "run", JOB, algorithm)
    assert job.returncode == 0, job.stderr
    report = load("run").to_dict()
    steps = {name: stream["steps"] for name, stream in report["streams"].items()}
    assert steps == {"train": updates, "rollout": rollouts, "eval": 2 * 5}, job.stderr
    assert {found["kind"] for found in report["findings"]} <= {"cpu_starved", "slow_start"}, job.stderr
    assert report["warnings"] == []
    if algorithm == "PPO":
        assert Path(report["streams"]["rollout"]["hot_lines"][0]["file"]) != JOB
