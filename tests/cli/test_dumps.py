"""`report` on a folder of flight recorder dumps."""

import json
import os
import pickle
from pathlib import Path

import pytest

from composer_loopprof import load
from tests.analysis.test_waits import BEFORE, WAITS, dump, entry

HANG = {"collective": "all_reduce", "group": "default_pg", "missing_ranks": [3]}


def write(name="nccl_trace_rank_{}", entries=(WAITS, WAITS, WAITS, BEFORE)):
    Path("dumps").mkdir()
    Path("dumps/notes.log").write_text("rank 3 was slow")
    for rank, own in enumerate(entries):
        content = dump(rank, own)
        if name.endswith(".json"):
            content["pg_status"] = {"0": {"last_enqueued_collective": "4", "last_completed_collective": "3"}}
        packed = json.dumps(content).encode() if name.endswith(".json") else pickle.dumps(content)
        Path("dumps", name.format(rank)).write_bytes(packed)


@pytest.mark.parametrize("name", ["_dump_{}", "rank{}_try2.pkl", "job77-{}-20261231.json", "{}"])
def test_any_names_and_both_formats(name):
    write(name)
    report = load("dumps").to_dict()
    assert report["hang"] == HANG and [finding["kind"] for finding in report["findings"]] == ["hang"]


def test_every_view_has_the_finding_with_the_line_of_the_call(loopprof):
    frames = [
        {
            "name": "all_reduce",
            "filename": "/env/site-packages/torch/distributed/distributed_c10d.py",
            "line": 9,
        },
        {"name": "log_loss", "filename": "/job/train.py", "line": 41},
    ]
    write(entries=[WAITS, WAITS, WAITS, [entry("0", "broadcast", 5) | {"frames": frames}]])
    for format in ("text", "html"):
        status, text, _ = loopprof("report", "dumps", "--format", format)
        assert status == 0 and "instead, at train.py:41" in " ".join(text.split())
    assert loopprof("report", "dumps", "--format", "csv")[0] == 0


def test_status_points_to_the_report(loopprof):
    write()
    status, _, message = loopprof("status", "dumps")
    assert status == 2 and "flight recorder dumps" in message and "loopprof report" in message


class Harmful:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "content", [b"", pickle.dumps({"pg_config": Harmful()}), pickle.dumps({"entries": 3})]
)
def test_a_bad_dump_is_named_and_never_run(loopprof, content):
    write()
    Path("dumps/nccl_trace_rank_3").write_bytes(content)
    status, text, error = loopprof("report", "dumps", "--format", "json")
    assert status == 0 and "nccl_trace_rank_3 cannot be read" in error and not Path("ran").exists()
    assert json.loads(text)["hang"] == HANG


def test_gloos_timeouts_which_look_finished():
    retired = {"profiling_name": "gloo:all_reduce", "retired": True}
    write(entries=[[entry("0", "", number) | retired] for number in (5, 5, 5, 4)])
    assert load("dumps").to_dict()["hang"] == HANG


def test_dumps_without_a_wait_are_no_all_clear():
    write(entries=[BEFORE] * 4)
    assert load("dumps").to_dict()["hang"] is None and "may still hang" in " ".join(
        str(load("dumps")).split()
    )


def test_one_dump_or_two_of_a_rank_are_refused(loopprof):
    write()
    assert "give the folder" in loopprof("report", "dumps/nccl_trace_rank_0")[2]
    Path("dumps/old_rank_0").write_bytes(Path("dumps/nccl_trace_rank_0").read_bytes())
    assert "do not tell their ranks apart" in loopprof("report", "dumps")[2]


@pytest.mark.parametrize(("incident", "ranks"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])])
def test_real_incidents_of_16_ranks(hang_dumps, incident, ranks):
    found = load(hang_dumps / incident).to_dict()["hang"]
    assert found == {
        "collective": "all_to_all",
        "group": "EXPERT_MODEL_PARALLEL_GROUP",
        "missing_ranks": ranks,
    }
