"""`loopprof report` on snapshots, and on pickles that are none."""

import json
import os
import pickle
from pathlib import Path

import pytest

FRAMES = [{"filename": "/job/<b>train.py", "line": 7, "name": "forward"}]


def snapshot(*actions):
    block = {"size": 2**30, "state": "active_allocated", "frames": FRAMES}
    events = [
        {"action": action, "size": 2**30, "addr": 0, "device_free": 5, "frames": FRAMES} for action in actions
    ]
    segment = {"device": 1, "address": 0, "total_size": 2**30, "blocks": [block]}
    return {"segments": [segment], "device_traces": [[], events]}


def report_on(loopprof, content, *options):
    Path("s.pickle").write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return loopprof("report", "s.pickle", *options)


@pytest.mark.parametrize("format", ["text", "json", "csv", "html"])
def test_every_format_shows_a_snapshot(loopprof, format):
    status, out, err = report_on(loopprof, snapshot("alloc", "oom"), "--format", format)
    assert (status, err) == (0, "") and ("peak_bytes" if format == "csv" else "out_of_memory") in out
    assert format != "html" or "<b>train" not in out


@pytest.mark.parametrize(
    ("content", "has_failed"),
    [
        (snapshot("oom", "alloc"), False),
        (snapshot(), False),
        (snapshot()["segments"], False),
        (snapshot("alloc", "oom", "free_requested", "free_completed"), True),
    ],
)
def test_only_a_failure_that_ends_the_history_is_a_finding(loopprof, content, has_failed):
    report = json.loads(report_on(loopprof, content, "--format", "json", "--gpu-memory", "2GB")[1])
    memory = report["memory"]
    assert (memory["device"], memory["peak_bytes"], memory["limit_bytes"]) == ("cuda:1", 2**30, 2 * 10**9)
    assert len(report["findings"]) == has_failed


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ({"segments": [MakesAFolder()]}, "mkdir, and only plain data is loaded"),
        (pickle.dumps(snapshot("alloc"))[:-30], "cannot be read"),
        (b"", "cut short or damaged"),
        ({"weights": [1.0]}, "is not a memory snapshot of torch's: it has no `segments`"),
        ({"segments": [{"address": 0, "total_size": -1, "blocks": []}]}, "total_size"),
        ({"segments": []}, "without any allocation"),
        ({"segments": [], "device_traces": [[{"action": "alloc"}] * 3_000] * 3_000}, "limit of 5,000,000"),
    ],
)
def test_anything_else_is_refused_in_one_line(loopprof, content, reason):
    status, out, err = report_on(loopprof, content)
    assert (status, out, len(err.splitlines())) == (2, "", 1) and reason in err and not Path("made").exists()


def test_a_pickle_past_the_limit_is_not_read(loopprof):
    with Path("s.pickle").open("wb") as file:
        file.truncate(501 * 10**6)
    assert "limit of 500 MB" in loopprof("report", "s.pickle")[2]
