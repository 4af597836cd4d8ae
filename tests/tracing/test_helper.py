"""The helper process starts and answers, whatever the job and its surroundings do."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from composer_loopprof import Profiler, TraceHandler, cyclic_schedule
from composer_loopprof.subprocesses import HelperDied
from composer_loopprof.traces.pending import Reply, Request
from composer_loopprof.tracing.helper_process import helper
from tests.support.loop import fit, report
from tests.support.processes import wait_for
from tests.support.traces import traced_steps

EVERY_THIRD = cyclic_schedule(warmup=1, active=2, repeat=0)


@pytest.fixture(autouse=True)
def no_helper_yet():
    helper.stop()


def helpers():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in children if any("import serve" in part for part in child.cmdline())]


def test_calls_and_profilers_share_one():
    fit(fit(Profiler(cyclic_schedule(), folder="run")))
    first = helpers()
    fit(Profiler(cyclic_schedule(), folder="other"))
    assert len(first) == 1 and helpers() == first


def test_it_gives_way_to_the_job_and_gets_no_signal_for_the_jobs_group():
    fit(Profiler(cyclic_schedule(), folder="run"))
    [process] = helpers()
    assert process.nice() == min(19, psutil.Process().nice() + 10)
    assert os.getsid(process.pid) == os.getsid(0)  # between sessions, Linux may ignore that priority
    assert os.getpgid(process.pid) != os.getpgid(0)


def test_a_killed_one_is_replaced_and_no_trace_is_lost(warned):
    def kill():
        wait_for(lambda: list(Path("run").rglob("*.job")))
        helpers()[0].kill()

    fit(Profiler(EVERY_THIRD, folder="run"), at={1: lambda: wait_for(helpers)[0].suspend(), 5: kill})
    assert traced_steps("run") == [[1, 2], [4, 5], [7, 8]] and not warned
    assert not os.listdir("run/loopprof/pending")


def test_one_that_is_killed_after_its_note_leaves_no_second_trace(monkeypatch, warned):
    ask = helper.ask

    def killed_before_it_clears_up(request):
        pending = {path: path.read_bytes() for path in Path("run").glob(f"*/*/{Path(request.job).stem}.*")}
        reply = ask(request)
        if request.is_retry:
            return reply
        for path, content in pending.items():
            path.write_bytes(content)
        raise HelperDied

    monkeypatch.setattr(helper, "ask", killed_before_it_clears_up)
    fit(Profiler(EVERY_THIRD, folder="run"))
    assert traced_steps("run") == [[1, 2], [4, 5], [7, 8]] and not warned
    assert len(report()["traces"]) == 3 and not os.listdir("run/loopprof/pending")


def test_a_fork_while_it_starts(monkeypatch):
    """A child that inherits Popen's own pipe would keep Popen from returning for as long as it lives."""
    pipe, is_starting, children = os.pipe, threading.Event(), []

    def slow_pipe():
        ends = pipe()
        if sys._getframe(1).f_code.co_name == "_execute_child":
            is_starting.set()
            time.sleep(0.3)
        return ends

    def fork():
        assert is_starting.wait(60)
        children.append(os.fork())
        if children == [0]:
            try:
                time.sleep(600)
            finally:
                os._exit(0)

    monkeypatch.setattr(subprocess.os, "pipe", slow_pipe)
    monkeypatch.setattr("composer_loopprof.record.call_end.FILES_TIMEOUT_S", 60)
    try:
        fit(Profiler(cyclic_schedule(), folder="run"), at={0: fork})
    finally:
        os.kill(children[0], 9)
        os.waitpid(children[0], 0)
    assert traced_steps("run") == [[1, 2, 3, 4]]


def test_whatever_is_printed_at_its_start(monkeypatch):
    Path("sitecustomize.py").write_text("print('cluster environment loaded', flush=True)")
    Path("python").write_text(f'#!/bin/sh\nprintf "no end of line"\nexec {sys.executable} "$@"\n')
    Path("python").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    monkeypatch.setattr(sys, "executable", os.path.abspath("python"))
    fit(Profiler(cyclic_schedule(), folder="run"))
    assert traced_steps("run") == [[1, 2, 3, 4]]


def test_whatever_the_working_directory_holds(monkeypatch):
    for module in ("signal", "random", "msgspec"):
        Path(f"{module}.py").write_text("raise SystemExit(1)")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    fit(Profiler(cyclic_schedule(), folder="run"))
    assert traced_steps("run") == [[1, 2, 3, 4]]


def test_a_working_directory_that_is_gone(tmp_path, warned):
    Path("gone").mkdir()
    os.chdir("gone")
    os.rmdir(tmp_path / "gone")
    fit(Profiler(cyclic_schedule(), folder=tmp_path / "run"))
    assert len(report(tmp_path / "run")["traces"]) == 1 and not warned


def test_cycles_that_come_too_fast_are_left_out(warned, monkeypatch):
    monkeypatch.setattr("composer_loopprof.tracing.saver.MAX_WAITING_CYCLES", 2)
    release = threading.Event()

    class Stuck(TraceHandler):
        def process_chrome_json_trace_file(self, filepath):
            release.wait(120)

    profiler = Profiler(cyclic_schedule(warmup=0, active=1, repeat=0), Stuck(), folder="run")
    fit(profiler, at={8: release.set})
    assert len(warned) == 1 and "faster than they are saved" in warned[0]
    assert traced_steps("run") == [[0], [1]]


def test_a_job_that_is_saving_is_still_running(loopprof):
    seen = []

    class Slow(TraceHandler):
        def process_chrome_json_trace_file(self, filepath):
            seen.append(wait_for(lambda: "saving traces" in (text := loopprof("status", "run")[1]) and text))

    fit(Profiler(cyclic_schedule(), trace_handlers=Slow(), folder="run"))
    assert "running" in seen[0] and "finished" in loopprof("status", "run")[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the helper's libraries from /proc")
def test_the_helper_has_no_torch_and_no_threads_that_would_take_the_jobs_cores():
    assert helper.ask(Request("/nowhere/loopprof/pending/missing.job")) != Reply()
    process = psutil.Process(helper.start().pid)
    assert not [library for library in process.memory_maps() if "libtorch" in library.path]
    assert process.num_threads() <= 3  # its own, and its timers for leaving: a cancelled one and the next
