"""What a cycle may take and keep, and how it shares torch.profiler."""

import gc
import time

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from composer_loopprof import Profiler, ProfilerAction, cyclic_schedule
from composer_loopprof.tracing.memory_watch import MemoryWatch
from tests.support.loop import fit, report
from tests.support.traces import assert_nested, names, trace_paths, traced_steps

EVERY_THIRD = cyclic_schedule(warmup=1, active=2, repeat=0)


def test_a_finished_cycle_keeps_no_session_and_no_tensor():
    inputs = []

    def each(number):
        torch.vmap(torch.sum)(x := torch.ones(4, 4))
        inputs.append(StorageWeakRef(x.untyped_storage()))

    gc.collect()
    gc.disable()
    try:
        fit(Profiler(EVERY_THIRD, folder="run"), each=each)
        assert not [one for one in gc.get_objects() if type(one) is torch.profiler.profile]
        assert all(storage.expired() for storage in inputs) and len(report()["traces"]) == 3
    finally:
        gc.enable()


@pytest.mark.parametrize(("action", "traced"), [("active", [[0, 1, 2, 3]]), ("warmup", [])])
def test_a_cycle_that_never_ends_is_cut(warned, monkeypatch, action, traced):
    monkeypatch.setattr("composer_loopprof.tracing.tracer.MAX_CYCLE_STEPS", 4)
    fit(Profiler(lambda _: ProfilerAction(action), folder="run"), 12)
    assert len(warned) == 1 and "limit" in warned[0]
    assert traced_steps("run") == traced and report()["streams"]["train"]["traced_steps"] == 4


def test_one_huge_step_is_cut_in_its_middle(warned, monkeypatch):
    used = [10**9]
    monkeypatch.setattr("composer_loopprof.tracing.tracer.MAX_CYCLE_BYTES", 10**6)
    monkeypatch.setattr(MemoryWatch, "_private_bytes", lambda self: used[0])

    def huge():
        deadline, x = time.monotonic() + 60, torch.ones(1, requires_grad=True)
        while torch.autograd._profiler_enabled() and time.monotonic() < deadline:
            x.exp().backward()
            used[0] += 1000
        x.erf()

    fit(Profiler(cyclic_schedule(), folder="run"), at={2: huge})
    assert len(warned) == 1 and "limit" in warned[0]
    assert [(trace["steps"], trace["partial"]) for trace in report()["traces"]] == [([1, 2], True)]
    [path] = trace_paths("run")
    assert "aten::exp" in names(path) and "aten::erf" not in names(path)
    assert_nested(path)


def test_memory_that_the_steps_take_in_the_warm_up_is_not_the_cycles(warned, monkeypatch):
    used = [10**9]
    monkeypatch.setattr("composer_loopprof.tracing.tracer.MAX_CYCLE_BYTES", 10**6)
    monkeypatch.setattr(MemoryWatch, "_private_bytes", lambda self: used[0])
    fit(
        Profiler(cyclic_schedule(), folder="run"),
        at={0: lambda: used.insert(0, 10**10)},
        each=lambda _: time.sleep(0.03),
    )
    assert traced_steps("run") == [[1, 2, 3, 4]] and not warned


def test_stacks_do_not_record_the_compiler(warned):
    compiled = torch.compile(lambda x: x.sin() + 1, backend="eager")
    fit(
        Profiler(cyclic_schedule(), folder="run", torch_prof_with_stack=True),
        at={2: lambda: compiled(torch.ones(3))},
    )
    assert len(warned) == 1 and "torch.compile" in warned[0]
    [path] = trace_paths("run")
    assert traced_steps("run") == [[1, 2]] and not [
        name for name in names(path) if "symbolic_convert" in name
    ]


def test_a_given_schedule_is_followed_exactly(warned):
    fit(Profiler(cyclic_schedule(), folder="run", torch_prof=False), batches=2, epochs=30)
    assert len(traced_steps("run")) == 30 and not warned


@pytest.mark.parametrize("starts_at", [-1, 2], ids=["before ours", "inside ours"])
def test_another_session_is_unharmed(warned, starts_at):
    other = torch.profiler.profile()
    if starts_at < 0:
        other.start()
    fit(Profiler(EVERY_THIRD, folder="run"), at={starts_at: other.start})
    other.stop()
    assert sum(event.name == "aten::tanh" for event in other.events()) == 9 - max(0, starts_at)
    assert len(warned) == 1 and "markers only" in warned[0]
    assert traced_steps("run") == [[1, 2], [4, 5], [7, 8]]


def test_another_session_with_torchs_own_schedule_is_unharmed(warned):
    counts = []
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=2, active=2, repeat=2),
        on_trace_ready=lambda other: counts.append(sum(e.name == "aten::tanh" for e in other.events())),
    ) as other:
        fit(Profiler(EVERY_THIRD), 12, each=lambda _: other.step())
    assert counts == [2, 2] and len(warned) == 1
