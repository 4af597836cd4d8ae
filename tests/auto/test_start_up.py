"""A script under `loopprof run` can be seen before its first step."""

import json

from composer_loopprof import load

from .support import SCRIPTS


def test_a_wait_before_the_first_step_is_seen_and_gives_a_slow_start_its_line(server, monkeypatch):
    outcome = server.run(SCRIPTS / "waits_at_the_start.py", settings=["torch_prof=false"])
    span, line = json.loads(outcome.out.splitlines()[0])
    assert span == "start-up" and line.endswith("waits_at_the_start.py:16 in wait_for_a_lock")
    for name in ("LEAST_START_S", "START_SHARE", "_LINE_SHARE"):
        monkeypatch.setattr(f"composer_loopprof.analysis.findings.job.{name}", 0)
    report = load("run").to_dict()
    assert report["other_runs"] == [] and report["run"]["attempts"] == 1 and report["hang"] is None
    [finding] = [one for one in report["findings"] if one["kind"] == "slow_start"]
    assert (finding["where"]["line"], finding["where"]["function"]) == (16, "wait_for_a_lock")
