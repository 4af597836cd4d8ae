"""Debugging aids that a real loop has left on."""

import cProfile
import sys
import tracemalloc
from contextlib import contextmanager, nullcontext

import pytest
import torch

from composer_loopprof import Profiler, cyclic_schedule
from tests.support.loop import fit, report


@contextmanager
def between(start, stop):
    start()
    try:
        yield
    finally:
        stop()


def modes():
    return [finding["subject"] for finding in report()["findings"] if finding["kind"] == "debug_mode"]


@pytest.mark.parametrize(
    ("subject", "mode"),
    [
        ("anomaly detection", lambda: torch.autograd.set_detect_anomaly(True)),
        ("tracemalloc", lambda: between(tracemalloc.start, tracemalloc.stop)),
        ("Python tracer", lambda: between(lambda: sys.settrace(lambda *_: None), lambda: sys.settrace(None))),
        ("Python profiler", cProfile.Profile),
    ],
)
def test_a_mode_that_is_left_on(subject, mode):
    with mode():
        fit(Profiler(folder="run", trace_streams=[], quiet=True))
    assert modes() == [subject]


def test_a_mode_that_is_turned_off_early_is_not_reported():
    torch.autograd.set_detect_anomaly(True)
    fit(Profiler(folder="run", trace_streams=[]), at={2: lambda: torch.autograd.set_detect_anomaly(False)})
    assert modes() == []


def test_our_own_tracing_and_settings_that_do_nothing_here_are_not_reported(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    fit(Profiler(folder="run", schedule=cyclic_schedule(wait=0, active=8), torch_prof_with_stack=True))
    assert modes() == []


@pytest.mark.parametrize(
    ("mode", "expected"), [(nullcontext, ["gradients in evaluation"]), (torch.no_grad, [])]
)
def test_gradients_in_evaluation(mode, expected):
    model, profiler = torch.nn.Linear(4, 1), Profiler(folder="run", trace_streams=[])
    with profiler:
        for batch in profiler.iterate([torch.ones(2, 4)] * 9):
            model(batch).sum().backward()
        for batch in profiler.iterate([torch.ones(2, 4)] * 9, stream="validation"):
            with mode():
                model(batch).tanh().sum()
    assert modes() == expected
