"""A signal's handler runs in whatever code comes next. What it raises reaches the job, even from ours."""

import gc
import signal
import sys
import time
import weakref
from itertools import count

import pytest
import torch

from composer_loopprof import Profiler, ProfilerAction, TraceHandler, cyclic_schedule
from composer_loopprof.record.signals import keeping_signals
from tests.support.loop import fit, report


class Preempted(Exception):
    """Some launchers' handlers raise an ordinary exception."""


@pytest.fixture(params=[KeyboardInterrupt, SystemExit, Preempted, TimeoutError])
def stop(request):
    """The exception that SIGUSR1 raises."""

    def handler(number, frame):
        raise request.param

    previous = signal.signal(signal.SIGUSR1, handler)
    yield request.param
    signal.signal(signal.SIGUSR1, previous)


def send(*args, **kwargs):
    signal.raise_signal(signal.SIGUSR1)


def test_a_collection_runs_no_python_code_of_ours_and_is_still_timed():
    called = []

    def collect():
        others = gc.callbacks[:-1]
        del gc.callbacks[:-1]
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_filename))
        gc.collect()
        sys.setprofile(None)
        gc.callbacks[:0] = others

    gc.collect()
    fit(Profiler(trace_streams=[], folder="run"), at={4: collect})
    assert not [name for name in called if "composer_loopprof" in name]
    assert report()["streams"]["train"]["garbage_collection"]["max_step"] == 4


def test_in_the_schedule(stop):
    with pytest.raises(stop):
        fit(Profiler(lambda state: send() or ProfilerAction.SKIP))


def test_in_a_trace_handler(stop):
    with pytest.raises(stop):
        fit(Profiler(trace_handlers=type("Mine", (TraceHandler,), {"process_duration_event": send})()))


@pytest.mark.parametrize("method", ["prepare_trace", "start_trace", "stop_trace", "export_chrome_trace"])
def test_in_torchs_profiler(stop, method, monkeypatch):
    original, sent = getattr(torch.profiler.profile, method), []

    def interrupted(*args):
        if not sent:
            sent.append(method)
            send()
        return original(*args)

    monkeypatch.setattr(torch.profiler.profile, method, interrupted)
    with pytest.raises(stop):
        fit(Profiler(folder="run"))
    assert not torch.autograd._profiler_enabled()
    assert len(fit(Profiler(folder="again")).summary().to_dict()["traces"]) == 1


class InterruptsTheEndOfACycle:
    """A profile function. It raises at one point before the export where Python looks for signals."""

    def __init__(self, point):
        self.points_left, self.has_begun, self.has_raised = point, False, False

    def __call__(self, frame, event, _):
        self.has_begun |= frame.f_code.co_name == "end_cycle"
        if frame.f_code.co_name == "end_marks":
            sys.setprofile(None)
        elif self.has_begun and event in ("call", "c_return") and "/tracing/" in frame.f_code.co_filename:
            self.points_left -= 1
            if self.points_left < 0:
                self.has_raised = True
                raise KeyboardInterrupt


def test_anywhere_in_the_end_of_a_cycle():
    prepare = torch.autograd.profiler._prepare_profiler
    for point in count():
        interrupter, has_reached_the_job = InterruptsTheEndOfACycle(point), False
        profiler = Profiler(cyclic_schedule(wait=0, warmup=1, active=1), folder=f"run{point}", quiet=True)
        try:
            fit(profiler, batches=3, at={1: lambda hook=interrupter: sys.setprofile(hook)})
        except KeyboardInterrupt:
            has_reached_the_job = True
        assert has_reached_the_job == interrupter.has_raised, point
        assert not torch.autograd._profiler_enabled(), point  # it would crash the process at its exit
        assert torch.autograd.profiler._prepare_profiler is prepare, point
        assert torch.nn.Module._compiled_call_impl is None, point
        if not interrupter.has_raised:
            break
    assert point > 20
    assert len(report(f"run{point}")["traces"]) == 1


def test_while_a_break_ends_the_epoch(stop, monkeypatch):
    monkeypatch.setattr("composer_loopprof.record.writer.RecordWriter.end_gap", send)
    with pytest.raises(stop):
        for _ in Profiler(trace_streams=[]).iterate(range(3)):
            break
        abs(0)  # Python looks for signals after each call


def test_in_a_finalizer(stop):
    def finalizer():
        with keeping_signals():
            send()
        time.sleep(0.05)  # a busy machine may keep it in here

    with pytest.raises(stop):
        weakref.finalize(set(), finalizer)
        time.sleep(60)
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL
