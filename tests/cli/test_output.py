"""Where results go: a stdout that fails, and `-o` to what is not a plain file."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a POSIX shell")


@pytest.fixture(autouse=True)
def trace(in_an_empty_folder):
    span = {"ph": "X", "cat": "cpu_op", "name": "é", "pid": 1, "tid": 1, "ts": 1, "dur": 1}
    Path("t.json").write_text(json.dumps([span]))


def shell(line, stdout=subprocess.PIPE, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "", **variables}
    command = ["sh", "-c", f'"$0" -m composer_loopprof {line}', sys.executable]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)


@pytest.mark.parametrize("command", ["report t.json", "merge t.json", "--help", "--version"])
@pytest.mark.parametrize(("redirection", "reason"), [(">/dev/full", "No space left"), (">&-", "is closed")])
def test_a_failing_stdout_gives_one_line(command, redirection, reason):
    done = shell(f"{command} {redirection}")
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and reason in line


def test_a_stdout_that_cannot_encode_the_report():
    done = shell("report t.json", PYTHONIOENCODING="ascii")
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and "PYTHONIOENCODING=utf-8" in line


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_failing_stderr_changes_nothing(redirection):
    done = shell(f"merge t.json {redirection}")
    assert done.returncode == 0 and json.loads(done.stdout)["traceEvents"]


@pytest.mark.parametrize("command", ["report", "merge"])
def test_a_reader_that_has_left_is_no_error(command):
    reader, writer = os.pipe()
    os.close(reader)
    done = shell(f"{command} t.json", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("command", [("report", "--format=json"), ("merge",)])
def test_output_goes_through_a_fifo(loopprof, command):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert loopprof(*command, "t.json", "-o", "pipe")[0] == 0
        assert Path("pipe").is_fifo() and json.load(reader)


def test_output_goes_through_a_link(loopprof):
    Path("link.json.gz").symlink_to("target")
    assert loopprof("merge", "t.json", "-o", "link.json.gz")[0] == 0
    assert Path("link.json.gz").is_symlink() and json.loads(gzip.decompress(Path("target").read_bytes()))


def test_run_keeps_the_exit_status_on_windows(loopprof, monkeypatch):
    Path("script.py").write_text("raise SystemExit(7)")
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(
        "composer_loopprof.cli.run.sys", SimpleNamespace(platform="win32", executable=sys.executable)
    )
    assert loopprof("run", "script.py")[0] == 7
