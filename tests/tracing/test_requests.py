"""`status`, `capture` and traces on a slowdown."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.store import live
from composer_loopprof.store.folder import RunFolder
from tests.support import forked
from tests.support.loop import fit
from tests.support.processes import wait_for
from tests.support.traces import names, read_json, steps_in, trace_paths

NEVER = cyclic_schedule(skip_first=10**9)


def endless_job(batches, hanging_rank=None):
    profiler, rank = Profiler(NEVER, folder="run"), dist.get_rank() if dist.is_initialized() else 0
    model = torch.nn.Linear(4, 1)

    def read_from_a_dead_mount():
        for number in range(batches):
            time.sleep(0.02)
            if rank == hanging_rank and number == 3:
                with profiler.marker("open shard"):
                    time.sleep(600)
            yield torch.ones(2, 4)

    with profiler:
        while True:
            for batch in profiler.iterate(read_from_a_dead_mount()):
                with profiler.marker("loss"):
                    loss = model(batch).sum().detach()
                    if dist.is_initialized():
                        dist.all_reduce(loss)
                if Path("stop").exists():
                    return


@pytest.fixture
def ranks(loopprof):
    def read(*options):
        status, text, _ = loopprof("status", "run", "--format", "json", *options)
        return json.loads(text)["ranks"] if status == 0 else []

    return read


def test_capture_from_another_process(loopprof, ranks):
    with forked.started(endless_job, 100_000) as job:
        wait_for(ranks)
        for length in (3, 1):
            status, printed, _ = loopprof("capture", "run", "--steps", length)
            [path] = printed.splitlines()
            steps = steps_in(path)
            assert status == 0 and steps == list(range(steps[0], steps[0] + length))
            assert "aten::addmm" in names(path)
            assert read_json(path)["loopprof"]["reason"].startswith("request")
        assert ranks()[0]["state"] == "running"
        Path("stop").touch()
        assert forked.exit_codes(job) == [0]
    assert len(trace_paths("run")) == 2 and ranks()[0]["state"] == "finished"
    status, _, error = loopprof("capture", "run")
    assert status == 2 and "no live job" in error
    assert "finished" in loopprof("status", "run", "--watch")[1]


def test_a_capture_goes_on_in_the_next_epoch_and_on_the_chosen_ranks(loopprof, ranks):
    with forked.started(endless_job, 3, world_size=2):
        wait_for(lambda: len(ranks()) == 2)
        status, printed, _ = loopprof("capture", "run", "--steps", 5, "--ranks", 1)
    steps = [step for path in printed.splitlines() for step in steps_in(path)]
    assert status == 0 and steps == list(range(steps[0], steps[0] + 5))
    assert all(path.name.startswith("rank1.") for path in trace_paths("run"))


def test_status_locates_a_rank_that_hangs_in_its_loader(loopprof, ranks):
    with forked.started(endless_job, 100, 1, world_size=2):
        wait_for(lambda: [(r["state"], r["step"]) for r in ranks("--stuck-after", 2)] == [("stuck", 3)] * 2)
        waiting, hanging = ranks("--stuck-after", 2)
        text = loopprof("status", "run", "--stuck-after", 2)[1]
        assert loopprof("capture", "run", "--timeout", 1)[0] == 2
    assert hanging["span"] == "data > open shard" and hanging["span_s"] > 2
    assert hanging["stack"][-1].endswith("in read_from_a_dead_mount")
    assert waiting["span"] == "loss" and waiting["stack"][-1].endswith("in all_reduce")
    assert "read_from_a_dead_mount" in text and "data > open shard" in text


@pytest.mark.parametrize("flaw", [None, "malformed", "too many steps", "another launch", "old", "other rank"])
def test_a_request_is_served_once_unless_it_is_flawed(flaw, monkeypatch):
    monkeypatch.setattr("composer_loopprof.record.collectors.HeartbeatWriter.interval_s", 0.01)

    def ask(step):
        if step == 2:
            wait_for(lambda: list(Path("run").rglob("*.heartbeat")))
            time.sleep(0.02)  # file times are coarse
            launch = "other" if flaw == "another launch" else RunFolder("run").run().header.launch
            steps, rank = 10**6 if flaw == "too many steps" else 2, int(flaw == "other rank")
            request = json.dumps({"id": "a1", "launch": launch, "ranks": [rank], "steps": steps})
            Path("request").write_text(request[:-9] if flaw == "malformed" else request)
            if flaw == "old":
                os.utime("request", (time.time() - 100,) * 2)
            Path("request").replace(live.request_path(Path("run")))
        if step in (2, 6):
            [heartbeat] = Path("run").rglob("*.heartbeat")
            for _ in range(2):
                before = heartbeat.stat().st_mtime_ns
                wait_for(lambda before=before: heartbeat.stat().st_mtime_ns > before)

    fit(Profiler(NEVER, folder="run"), 10, each=ask)
    assert list(map(steps_in, trace_paths("run"))) == ([] if flaw else [[3, 4]])


@pytest.mark.parametrize("steps", [0, 1001])
def test_capture_has_a_limit(loopprof, steps):
    assert loopprof("capture", "run", "--steps", steps) == (
        2,
        "",
        "loopprof: --steps must be from 1 to 1,000\n",
    )


def test_a_slowdown_is_traced_with_a_cool_down_and_a_cap(clock, warned):
    # A blip; a slowdown; one inside the cool-down; one after it; one past the cap.
    slow = {30, 31, *range(40, 46), *range(50, 56), *range(80, 86), *range(120, 126)}
    settings = {"factor": 2, "steps": 3, "cooldown_s": 5000, "max_captures": 2}
    profiler = Profiler(NEVER, folder="run", trace_on_slowdown=settings)
    fit(profiler, 130, each=lambda step: clock.advance(400 if step in slow else 100))
    traces = load("run").to_dict()["traces"]
    assert [trace["steps"] for trace in traces] == [[43, 44, 45], [83, 84, 85]] and not warned
    assert traces[0]["reason"] == "slowdown: 3 steps took 4.0 times the usual 100 s"


@pytest.mark.parametrize("setting", [1, "2", {"factr": 2}, {"steps": 0}, {"cooldown_s": -1}])
def test_a_bad_slowdown_setting_is_refused(setting):
    with pytest.raises(ValueError, match=r"^trace_on_slowdown"):
        Profiler(trace_on_slowdown=setting)
