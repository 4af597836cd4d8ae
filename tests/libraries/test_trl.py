"""TRL's GRPO under `loopprof run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from composer_loopprof import load

JOB = Path(__file__).with_name("jobs") / "grpo.py"


def test_grpo_has_its_updates_rollouts_and_generations():
    command = [sys.executable, "-m", "composer_loopprof", "run", "--set", "profiler.folder=run", JOB]
    job = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True)
    lengths = json.loads(job.stdout.splitlines()[-1])  # of each generation's answers, as TRL counts them
    report = load("run").to_dict()
    streams = report["streams"]
    steps = {name: stream["steps"] for name, stream in streams.items()}
    assert steps == {"train": 24, "rollout": 12, "generate": 12}

    train, generate = (streams[name]["throughput"] for name in ("train", "generate"))
    assert train["samples_per_s"] * streams["train"]["step_s"] == pytest.approx(8, rel=0.2)
    tokens, slots = sum(map(sum, lengths)), sum(len(batch) * max(batch) for batch in lengths)
    assert generate["padding_share"] == pytest.approx(1 - tokens / slots)
    per_answer = generate["generated_tokens_per_s"] / generate["samples_per_s"]
    assert per_answer == pytest.approx(tokens / (12 * 16), rel=0.15)

    rollout = streams["rollout"]
    assert rollout["phases"]["forward"]["count"] == 12 and rollout["phases"]["other"]["min_s"] >= 0.02
    assert "reward" in [line["function"] for line in rollout["hot_lines"]]
    assert {found["kind"] for found in report["findings"]} <= {"cpu_starved"}
    assert report["warnings"] == [] and report["traces"][0]["stream"] == "train"
