"""A signal's handler runs in whatever code comes next. What it raises reaches the job, even from ours."""

import gc
import re
import signal
import sys
import time
import weakref
from itertools import count

import pytest
import torch

from composer_loopprof import Profiler, ProfilerAction, TraceHandler, cyclic_schedule
from composer_loopprof.record.collectors import COLLECTORS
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
        _alive = [[] for _ in range(500_000)]  # or the collection may be too short to be kept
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


@pytest.mark.parametrize("collector", COLLECTORS)
def test_while_the_collectors_start(collector, monkeypatch, warned):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(collector, "start", interrupt)
    callbacks = gc.callbacks[:]
    with pytest.raises(KeyboardInterrupt):
        fit(Profiler(folder="run"))
    assert not warned and gc.callbacks == callbacks and report()["state"] == "failed"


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
        fit(Profiler(cyclic_schedule(), folder="run"))
    assert not torch.autograd._profiler_enabled()
    assert len(fit(Profiler(cyclic_schedule(), folder="again")).summary().to_dict()["traces"]) == 1


TRACING_CODE = re.compile(
    r"/tracing/(tracer|cycle|modules|memory_watch|torch_session)|/torch/\w+/profiler\.py"
)


def interrupt_at_a_new_point(tried):
    """Raises at the next point of the tracing code, not yet in `tried`, where Python looks for signals."""

    def look(frame, event, _):
        if event == "call" and frame.f_code.co_name == "<genexpr>":
            return  # closing one counts as a call too, and Python looks for no signal there
        point = (frame.f_code, frame.f_lasti)
        is_tracing = event in ("call", "c_return") and TRACING_CODE.search(frame.f_code.co_filename)
        if is_tracing and point not in tried:
            tried.append(point)
            raise KeyboardInterrupt  # Python also takes this function off

    sys.setprofile(look)


def test_anywhere_in_a_cycle():
    prepare, tried = torch.autograd.profiler._prepare_profiler, []
    for run in count():
        profiler = Profiler(cyclic_schedule(wait=1, warmup=1, active=1), folder=f"run{run}", quiet=True)
        at = {0: lambda: interrupt_at_a_new_point(tried), 3: lambda: sys.setprofile(None)}
        try:
            fit(profiler, batches=4, at=at)
        except KeyboardInterrupt:
            # A session that stays on would crash the process at its exit.
            assert not torch.autograd._profiler_enabled(), tried[-1]
            assert torch.autograd.profiler._prepare_profiler is prepare, tried[-1]
            assert torch.nn.Module._compiled_call_impl is None, tried[-1]
        else:
            break
    assert run == len(tried) > 100  # each one has reached the job
    assert len(report(f"run{run}")["traces"]) == 1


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
