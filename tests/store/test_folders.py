"""Reading run folders: released formats, and those that are missing or damaged."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.traces.pending import Reply
from composer_loopprof.tracing.saver import Saver
from tests.support.core import short_run
from tests.support.traces import steps_in

FIXTURES = Path(__file__).parents[1] / "fixtures"
COMMANDS = ("report", "merge", "status", "capture")


def assert_holds(found, expected, path="report"):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{path}.{key}")
    elif path.endswith("hot_lines"):  # their times are estimates, which a later release may refine
        times = [{(row["file"], row["line"]): row["seconds"] for row in rows} for rows in (found, expected)]
        assert times[0] == pytest.approx(times[1], abs=0.02), path
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{path}[{index}]")
    else:
        assert found == pytest.approx(expected), path


@pytest.mark.parametrize("name", ["format1", "sampled"])
def test_a_released_format_opens_whole(name, loopprof):
    """`expected.json` has the figures that the folder's own release reported. 8375d2e wrote `sampled`."""
    shutil.copytree(FIXTURES / name, "run")
    report = load("run").to_dict()
    assert_holds(report, json.loads(Path("run/expected.json").read_text()))
    assert not report["damage"]
    assert [steps_in(trace["path"]) for trace in report["traces"]] == [t["steps"] for t in report["traces"]]
    assert "finished" in loopprof("status", "run")[1]


def test_a_released_run_with_stack_samples_serves_every_command(loopprof):
    shutil.copytree(FIXTURES / "sampled", "run")
    found = [
        (one["kind"], one["where"] and one["where"]["function"]) for one in load("run").to_dict()["findings"]
    ]
    assert found == [("input_bound", "__getitem__"), ("slow_code", "log"), ("cpu_starved", None)]
    assert "time.sleep(0.008)" in loopprof("report", "run")[1]
    for command in (["report", "--format=html"], ["report", "--format=csv"], ["compare", "run"]):
        status, output, error = loopprof(*command, "run")
        assert (status, error) == (0, "") and "train" in output
    loopprof("merge", "run", "-o", "merged.json")
    assert steps_in("merged.json") == [11, 12]


@pytest.fixture
def record():
    short_run(Profiler(cyclic_schedule()))
    [path] = Path("run").rglob("*.record")
    return path


def assert_refused(result, reason):
    status, output, error = result
    assert (status, output, len(error.splitlines())) == (2, "", 1) and reason in error


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_or_empty_folder(loopprof, command):
    assert_refused(loopprof(command, "run"), "does not exist")
    Path("run").mkdir()
    assert_refused(loopprof(command, "run"), "holds no run record")


def test_a_folder_above_the_run_suggests_it(loopprof, record):
    assert_refused(loopprof("report", "."), "did you mean run?")


@pytest.mark.parametrize("command", ["report", "merge"])
def test_a_file_that_is_no_trace(loopprof, command):
    Path("notes.json").write_text("[1, 2")
    assert_refused(loopprof(command, "notes.json"), "notes.json")


def test_a_newer_format(loopprof, record):
    record.write_bytes(record.read_bytes().replace(b"LOOPPROF\x01", b"LOOPPROF\x02"))
    assert_refused(loopprof("report", "run"), "has format 2")


def test_a_damaged_file_is_named_and_the_rest_is_read(loopprof, record):
    record.with_name("rank00001-1.record").write_bytes(b"garbage")
    with record.open("ab") as file:
        file.write(b"more garbage")
    status, output, error = loopprof("report", "run", "--format", "json")
    assert status == 0 and json.loads(output)["streams"]["train"]["steps"] == 6
    assert "rank00001-1.record is damaged" in error and f"{record.name} is damaged" in error
    record.unlink()
    assert_refused(loopprof("report", "run"), "rank00001-1.record is damaged")


def test_any_cut_or_flipped_byte_gives_a_report_or_a_refusal(loopprof, record):
    whole = record.read_bytes()
    for at in range(0, len(whole), 23):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]):
            record.write_bytes(content)
            assert loopprof("report", "run")[0] in (0, 2)


def test_a_moved_folder_opens(record):
    Path("run").rename("elsewhere")
    [trace] = load("elsewhere").to_dict()["traces"]
    assert steps_in(trace["path"]) == [1, 2, 3, 4]


@pytest.fixture
def unfinished(monkeypatch):
    """The files of a cycle whose helper died."""
    monkeypatch.setattr(Saver, "_ask_helper", lambda *_: Reply())
    short_run(Profiler(cyclic_schedule()))
    return next(Path("run").rglob("*.export"))


def test_the_report_finishes_what_the_helper_did_not(unfinished):
    [trace] = load("run").to_dict()["traces"]
    assert steps_in(trace["path"]) == [1, 2, 3, 4] and not unfinished.exists()


@pytest.mark.parametrize("linked", ["export", "torch_traces"])
def test_finishing_follows_no_link_out_of_the_folder(unfinished, linked):
    (outside := Path("outside").absolute()).mkdir()
    if linked == "export":
        unfinished.symlink_to(unfinished.rename(outside / "export"))
    else:
        Path("run/torch_traces").symlink_to(outside)
    report = load("run").to_dict()
    assert not report["traces"] and "the folder" in report["damage"][0]
    assert not list(outside.rglob("*.json"))


def test_merge_writes_to_stdout_and_refuses_what_matches_nothing(loopprof, record):
    assert len(json.loads(loopprof("merge", "run")[1])["traceEvents"]) > 20
    assert_refused(loopprof("merge", "run", "--ranks", "3"), "no trace in run matches")
    assert_refused(loopprof("merge", "run", "--steps", "x"), "--steps takes numbers")


def test_a_report_imports_no_torch(record):
    program = "import sys; from composer_loopprof.cli.main import main; main(['report', 'run'])"
    subprocess.run([sys.executable, "-c", f"{program}; sys.exit('torch' in sys.modules)"], check=True)
