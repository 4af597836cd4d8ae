"""What sampling leaves as it is."""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.record.collectors import stacks
from composer_loopprof.record.sampling import activity
from composer_loopprof.record.sampling import thread as sampler_thread
from composer_loopprof.tracing.torch_session import TorchSession
from tests.support import forked

from .jobs import Rows, compute, train, wait

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's calls")


def handlers():
    return [signal.getsignal(number) for number in signal.valid_signals()]


def job_that_notices_every_signal():
    sampler_thread.FIRST_INTERVAL_S, received = 0.008, []
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda number, _: received.append(number))
    before = handlers()
    with Profiler(folder="run", trace_streams=[], quiet=True) as profiler:
        results = [ctypes.CDLL(None).usleep(10_000) for _ in profiler.iterate(range(30))]
        assert handlers() == before and not psutil.Process().children()
    assert not received and results == [0] * 30
    assert profiler.summary().to_dict()["streams"]["train"]["hot_lines"]


def test_no_signal_is_taken_or_sent_and_no_system_call_is_cut_short():
    # Not in this process, which gets a SIGCHLD whenever a child of an earlier test ends.
    forked.run(job_that_notices_every_signal)


def test_the_jobs_switch_interval_and_garbage_collector_stay_as_it_sets_them(profiler):
    usual = sys.getswitchinterval()
    try:
        with profiler:
            for step in profiler.iterate(range(200)):
                (gc.disable if step % 2 else gc.enable)()
                sys.setswitchinterval(0.002 if step % 2 else 0.004)
                time.sleep(0.002)
                assert gc.isenabled() != bool(step % 2)
        assert sys.getswitchinterval() == pytest.approx(0.002)
    finally:
        sys.setswitchinterval(usual)
        gc.enable()


def test_a_forked_child_has_the_usual_switch_interval_and_torchs_own_loop(profiler):
    usual, own_loop, statuses = sys.getswitchinterval(), worker._worker_loop, []
    with profiler:
        for _ in profiler.iterate(range(8)):
            while sys.getswitchinterval() == usual:
                time.sleep(0.0005)
            if not (child := os.fork()):
                os._exit(sys.getswitchinterval() != usual or worker._worker_loop is not own_loop)
            statuses.append(os.waitpid(child, 0)[1])
    assert statuses == [0] * 8 and worker._worker_loop is own_loop


def test_without_the_gil_no_stack_is_read_and_the_report_says_why(profiler, monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    own_loop = worker._worker_loop
    with profiler:
        for _ in profiler.iterate(range(5)):
            time.sleep(0.02)
            assert worker._worker_loop is own_loop
    report = profiler.summary().to_dict()
    assert not report["streams"]["train"].get("hot_lines")
    assert any("PYTHON_GIL=1" in sentence for sentence in report["not_checked"])


def test_many_short_calls_leave_nothing_behind(profiler):
    def call():
        for _ in profiler.iterate(range(2)):
            time.sleep(0.001)
        return psutil.Process().num_fds()

    usual, first = sys.getswitchinterval(), call()
    assert [call() for _ in range(30)][-1] <= first and sys.getswitchinterval() == usual
    assert not [thread for thread in threading.enumerate() if "sampler" in thread.name]


def test_a_sample_keeps_no_tensor_alive(profiler):
    def holding_a_tensor():
        tensor = torch.ones(4)
        time.sleep(0.03)
        return weakref.ref(tensor)

    assert not any(holding_a_tensor()() is not None for _ in profiler.iterate(range(8)))


class Noisy(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index) * torch.rand(4) * random.random()


def test_weights_and_random_numbers_are_those_of_a_job_without_it(often):
    def result(is_on):
        torch.manual_seed(0)
        random.seed(0)
        model, loader = torch.nn.Linear(4, 1), DataLoader(Noisy(compute, 0.01), num_workers=1, shuffle=True)
        train(Profiler(folder=str(is_on), trace_streams=[], sample_stacks=is_on), loader, model=model)
        return model.weight.tolist(), random.random()

    assert result(True) == result(False)


def test_a_fault_of_the_sampler_is_one_warning_and_the_timings_are_kept(profiler, warned, monkeypatch):
    monkeypatch.setattr(stacks.StackReader, "stack", lambda *arguments: 1 / 0)
    report = train(profiler, [torch.ones(4)] * 10, lambda step: wait(0.02))
    assert report["streams"]["train"]["steps"] == 10 and "the stack sampler failed" in warned.pop()


def test_source_files_that_hang_cost_only_their_text(profiler, monkeypatch):
    thawed = threading.Event()
    monkeypatch.setattr(stacks.SourceFiles, "source", lambda *arguments: thawed.wait() and None)
    try:
        stream = train(profiler, [torch.ones(4)] * 10, lambda step: wait(0.02))["streams"]["train"]
    finally:
        thawed.set()
    assert stream["steps"] == 10 and stream["hot_lines"][0]["source"] is None


def test_threads_that_compete_for_the_gil_keep_their_switch_interval(profiler, monkeypatch):
    monkeypatch.setattr(activity, "_BUSY_SHARE", 0.02)  # a loaded machine gives the thread little
    seen, is_done = [], threading.Event()

    def prepare_batches():
        while not is_done.is_set():
            seen.append(sys.getswitchinterval())
            sum(range(10_000))

    thread, usual = threading.Thread(target=prepare_batches), sys.getswitchinterval()
    thread.start()
    try:
        report = train(profiler, [torch.ones(4)] * 30, lambda step: wait(0.04))
    finally:
        is_done.set()
        thread.join()
    assert set(seen[-len(seen) // 4 :]) == {usual}
    assert any("other threads" in sentence for sentence in report["not_checked"])


def test_no_sampler_spins_for_the_gil_while_a_trace_is_exported(monkeypatch):
    usual, export, seen = sys.getswitchinterval(), TorchSession.export, set()

    def slow_export(session, path):
        time.sleep(0.05)  # for a sample that was under way
        until = time.monotonic() + 0.3
        while time.monotonic() < until:
            seen.add(sys.getswitchinterval())
        export(session, path)

    monkeypatch.setattr(TorchSession, "export", slow_export)
    with Profiler(cyclic_schedule(active=1), folder="run") as profiler:
        for _ in profiler.iterate(range(3)):
            pass
        until = time.monotonic() + 10
        while sys.getswitchinterval() == usual:  # after the cycle, samples are exact again
            assert time.monotonic() < until
    assert seen == {usual}
