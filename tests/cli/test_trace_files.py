"""`report` and `merge` on any file: a result, or one line that says what is wrong with it."""

import gzip
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.simulated import write_run
from composer_loopprof import JSONTraceHandler, Profiler, cyclic_schedule
from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk
from tests.support.core import short_run
from tests.support.traces import spans

both_commands = pytest.mark.parametrize("command", ["report", "merge"])


def assert_refused(result, reason):
    status, output, error = result
    assert (status, output, len(error.splitlines())) == (2, "", 1) and reason in error


def test_the_files_of_json_trace_handler_are_read(loopprof):
    short_run(Profiler(cyclic_schedule(), trace_handlers=JSONTraceHandler(folder="json")))
    [path] = Path("json").glob("ep*.json")
    trace = json.loads(loopprof("report", path, "--format=json")[1])["trace"]
    assert trace["steps"] == 4 and "aten::exp" in str(trace["operators"])
    assert loopprof("merge", path, "-o", "merged.json")[0] == 0
    assert [span["name"] for span in spans("merged.json") if span["name"] == "forward"] == ["forward"] * 4
    assert "rank 0: CPU" in Path("merged.json").read_text()


def test_begin_and_end_events_are_matched_on_each_thread(loopprof):
    edges = [
        ("E", "", 1, 0),
        ("B", "a", 1, 1),
        ("B", "b", 1, 2),
        ("B", "open", 2, 3),
        ("E", "", 1, 4),
        ("E", "", 1, 9),
    ]
    events = [
        {"ph": ph, "name": name, "cat": "c", "pid": 0, "tid": tid, "ts": ts} for ph, name, tid, ts in edges
    ]
    Path("t.json").write_text(json.dumps(events))
    loopprof("merge", "t.json", "-o", "merged.json")
    assert {span["name"]: span["dur"] for span in spans("merged.json")} == {"a": 8, "b": 2, "open": 6}


@both_commands
def test_a_trace_past_the_limit(loopprof, command):
    Path("large.json").touch()
    os.truncate("large.json", 2 * 10**9 + 1)  # sparse, so it takes no space
    assert_refused(loopprof(command, "large.json"), "limit of 2,000 MB")


@both_commands
def test_the_limit_counts_unpacked_bytes(loopprof, command, monkeypatch):
    monkeypatch.setattr("composer_loopprof.traces.trace_file.MAX_JSON_BYTES", 10**6)
    content = json.dumps(_valid_trace()).encode()
    Path("fits.gz").write_bytes(gzip.compress(content.ljust(10**6)))
    Path("bomb.gz").write_bytes(gzip.compress(content.ljust(10**6 + 1)))
    assert loopprof(command, "fits.gz")[0] == 0
    assert_refused(loopprof(command, "bomb.gz"), "limit of 1 MB")


def test_a_record_past_the_limit(loopprof):
    [record] = Path(write_run("run", steps=10)).rglob("*.record")
    os.truncate(record, 2 * 10**9 + 1)
    assert_refused(loopprof("report", "run"), "limit of 2,000 MB")


def test_a_frame_that_unpacks_past_the_limit(loopprof, monkeypatch):
    [record] = Path(write_run("run", steps=10)).rglob("*.record")
    frames.append(record, Chunk(warnings=["x" * 10**6]))
    monkeypatch.setattr(frames, "_MAX_FRAME_BYTES", 10**6)
    status, _, error = loopprof("report", "run")
    assert status == 0 and "is damaged after byte" in error


@both_commands
def test_too_little_memory(loopprof, command, monkeypatch):
    Path("t.json").write_text("[]")
    monkeypatch.setattr("composer_loopprof.traces.trace_file.decode", lambda content: bytearray(2**62))
    assert_refused(loopprof(command, "t.json"), "out of memory")


@both_commands
def test_deep_nesting_and_an_unknown_home(loopprof, command):
    Path("deep.json").write_text('{"traceEvents": [], "a": ' + "[" * 200_000 + "]" * 200_000 + "}")
    assert_refused(loopprof(command, "deep.json"), "deep.json cannot be read")
    assert_refused(loopprof(command, "~nosuchuser/run"), "does not exist")


def _valid_trace():
    def span(cat, name, ts, dur, pid=1, **args):
        return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": 1, "ts": ts, "dur": dur, "args": args}

    def about(what, **args):
        return {"ph": "M", "name": what, "pid": 1, "tid": 1, "args": args}

    events = [
        about("process_labels", labels="CPU"),
        about("thread_name", name="main"),
        about("global_rank", value=0),
        span("user_annotation", "ProfilerStep#1", 0, 50),
        span("user_annotation", "ProfilerStep#2", 50, 50),
        span("phase", "forward", 51, 40, phase="forward"),
        span("python_function", "train.py(1): f", 52, 45),
        span("cpu_op", "record_param_comms", 53, 20, **{"External id": 1}),
        span("user_annotation", "nccl:all_reduce", 54, 10, **{"External id": 2}),
        span("cuda_runtime", "cudaLaunchKernel", 55, 2, correlation=3),
        span("kernel", "ncclKernel", 60, 30, pid=0, correlation=3),
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "pid": 1, "tid": 1, "ts": 55, "id": 3},
        {"ph": "B", "name": "pair", "pid": 1, "tid": 2, "ts": 1},
        {"ph": "E", "name": "pair", "pid": 1, "tid": 2, "ts": 2},
    ]
    return {"baseTimeNanoseconds": 10**18, "distributedInfo": {"rank": 0}, "traceEvents": events}


def _fields(node):
    """Every (container, key) under a JSON value."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _fields(node[key])


_ODD_VALUES = [None, True, -1, 0, 2**70, 0.5, 1e308, -1e19, "", "X", "7", [], [1], {}, {"a": 1}]
_CHANGES = st.tuples(st.sampled_from(range(len(list(_fields(_valid_trace()))))), st.sampled_from(_ODD_VALUES))


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(changes=st.lists(_CHANGES, min_size=1, max_size=3))
def test_fields_of_any_type_give_a_result_or_a_refusal(loopprof, changes):
    trace = _valid_trace()
    fields = list(_fields(trace))
    for index, value in changes:
        container, key = fields[index]
        container[key] = value
    Path("t.json").write_text(json.dumps(trace))
    for command in (["merge"], ["report"], ["report", "--format=html"]):
        result = loopprof(*command, "t.json")
        if result[0] != 0:
            assert_refused(result, "t.json cannot be read")
