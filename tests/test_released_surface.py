"""What release 013b7e8 offered and wrote keeps working. Its own code made everything in fixtures/released."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

import composer_loopprof
from composer_loopprof import Marker, Profiler, Summary, load
from tests.support import surface
from tests.support.traces import names, steps_in

RELEASED = surface.FIXTURES / "released"


@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_public_is_gone(part):
    expected = set(json.loads((RELEASED / "surface.json").read_text())[part])
    assert expected and sorted(expected - set(surface.PARTS[part]())) == []


def test_a_trace_that_it_left_pending_is_finished():
    shutil.copytree(RELEASED / "killed", "run")
    for path in Path("run").rglob("*"):
        os.utime(path, (0, 0))  # a fresh checkout would look like a live job on another node
    report = load("run").to_dict()
    [trace] = report["traces"]
    assert steps_in(trace["path"]) == [1, 2] and {"forward", "aten::exp"} <= set(names(trace["path"]))
    assert not report["damage"] and not list(Path("run").rglob("*.job"))


def test_its_pickled_marker_loads_and_works():
    marker = pickle.loads((RELEASED / "marker.pickle").read_bytes())
    with marker:
        assert isinstance(marker, Marker) and marker(abs)(-3) == 3


def test_its_pickled_profiler_loads_and_records():
    profiler = pickle.loads((RELEASED / "profiler.pickle").read_bytes())
    assert isinstance(profiler, Profiler)
    with profiler:
        assert list(profiler.iterate(range(3))) == [0, 1, 2]
    summary = profiler.summary()
    assert isinstance(summary, Summary) and summary.to_dict()["streams"]["train"]["steps"] == 3


def test_the_command_states_the_version(loopprof):
    assert loopprof("--version") == (0, f"loopprof {composer_loopprof.__version__}\n", "")
