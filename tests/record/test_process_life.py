"""The account of a job's wall time, on a real process and on planted records."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from pytest import approx

from composer_loopprof import load
from composer_loopprof.phases import PHASES
from composer_loopprof.store import frames
from composer_loopprof.store.schema import ROW, Chunk, Event, Header, StartUp, StreamInfo, pack

QUICK = StartUp(4, 1, 4)
SCRIPT = """
import atexit, time
atexit.register(lambda: print(time.time()))
time.sleep(1)
from composer_loopprof import Profiler
with Profiler(folder="run", trace_streams=[], quiet=True) as profiler:
    for _ in profiler.iterate(range(10)):
        time.sleep(0.05)
time.sleep(0.7)
"""


def test_a_process_is_accounted_for_from_its_start_to_its_exit():
    began = time.time()
    ended = float(subprocess.run([sys.executable, "-c", SCRIPT], check=True, capture_output=True).stdout)
    report = load("run").to_dict()
    lifetime, parts = report["lifetime"], report["lifetime"]["parts"]
    assert lifetime["wall_s"] == approx(ended - began, abs=0.3, rel=0.05)
    assert sum(parts.values()) == approx(lifetime["wall_s"])
    assert parts["start_up"] > 1 and parts["steps"] >= 0.5 and parts["other"] >= 0.7
    assert "slow_start" not in [finding["kind"] for finding in report["findings"]]


def write_attempt(started, steps, before=QUICK, host="lightning", has_finished=False):
    """Steps take 1 s, and every 50th saves for 2 s. Returns the time of its end."""
    rows = np.zeros(len(steps), ROW)
    rows["step"] = steps
    rows["phases"][:, PHASES.index("backward")] = 1
    rows["phases"][rows["step"] % 50 == 49, PHASES.index("checkpoint")] = 2
    ends = rows["phases"].sum(axis=1).cumsum()
    rows["start"][1:] = ends[:-1]
    header = Header(
        run_name="job",
        host=host,
        rank=0,
        world_size=1,
        node="gone",
        pid=1,
        launch=str(started),
        starts={"agent": started},
        started=1e9 + started,
        resumed=steps[0] > 0,
        first_step=steps[0],
        machine={},
        span_cost_s=0,
        start_up=before,
        has_events=True,
    )
    path = Path("run/loopprof", f"rank00000-{started:06d}.record")
    path.parent.mkdir(parents=True, exist_ok=True)
    frames.create(path, Chunk(header=header))
    events = [Event("began", 0), *[Event("finished", float(ends[-1]))] * has_finished]
    frames.append(path, Chunk(streams=[StreamInfo("train", {})], rows=pack(rows), events=events))
    return started + int(ends[-1])


def findings():
    return {finding["kind"]: finding for finding in load("run").to_dict()["findings"]}


def test_two_restarts_have_their_repeated_steps_and_downtime():
    end = write_attempt(0, range(80))
    end = write_attempt(end + 30 + 5, range(50, 140))
    end = write_attempt(end + 10 + 5, range(100, 200), has_finished=True)
    lifetime = load("run").to_dict()["lifetime"]
    expected = {"start_up": 15, "steps": 200, "repeated": 70, "checkpoint": 8, "downtime": 40}
    assert {name: seconds for name, seconds in lifetime["parts"].items() if seconds} == approx(expected)
    assert (lifetime["wall_s"], lifetime["goodput"]) == approx((5 + end, 200 / 333))
    assert list(findings()) == ["lost_work"]
    lost = findings()["lost_work"]
    assert lost["seconds"] == approx(70 + 40 + 10) and "70 repeated steps" in lost["evidence"]
    assert "interval of 23 steps" in lost["advice"]  # the root of 2 * 2 s * 135 s


def test_a_pause_between_two_finished_parts_is_no_lost_work():
    end = write_attempt(0, range(100), has_finished=True)
    write_attempt(end + 1000, range(100, 200), has_finished=True)
    assert load("run").to_dict()["lifetime"]["parts"]["downtime"] == approx(995)
    assert findings() == {}


def test_a_loop_that_counts_from_zero_again_is_not_said_to_repeat():
    write_attempt(write_attempt(0, range(80), host="plain") + 6, range(80), host="plain")
    report = load("run").to_dict()
    assert report["run"]["attempts"] == 2 and report["lifetime"]["parts"]["repeated"] == 0
    assert any(sentence.startswith("Repeated steps") for sentence in report["not_checked"])


def test_a_slow_start_says_where_the_time_went():
    write_attempt(0, range(40), StartUp(12, 30, 10), has_finished=True)
    (finding,) = findings().values()
    assert (finding["kind"], finding["seconds"]) == ("slow_start", approx(32))
    assert "30 s between the profiler's start and the loop" in finding["evidence"]
    assert "building the model" in finding["advice"]


def test_long_imports_are_no_finding():
    write_attempt(0, range(10), StartUp(25, 2, 24), has_finished=True)
    assert findings() == {}
