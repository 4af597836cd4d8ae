"""Whatever goes wrong with the profiler, training goes on, with one warning."""

import asyncio
import threading
from pathlib import Path

import psutil
import pytest
import torch

from composer_loopprof import JSONTraceHandler, Profiler, ProfilerAction, TraceHandler, cyclic_schedule
from tests.support.loop import fit, report, steps
from tests.support.traces import assert_nested, names, read_json, trace_paths, traced_steps

EVERY_THIRD = cyclic_schedule(warmup=1, active=2, repeat=0)


@pytest.mark.parametrize("error", [RuntimeError("mine"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_an_exception_in_mid_cycle_passes_and_leaves_a_partial_trace(error, warned):
    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        fit(Profiler(cyclic_schedule(), folder="run"), at={3: fail})
    assert raised.value is error and error.__context__ is None and not warned
    assert [(trace["steps"], trace["partial"]) for trace in report()["traces"]] == [([1, 2, 3], True)]
    assert_nested(*trace_paths("run"))


ODD_NAMES = ['say "hi"', "back\\slash", "{braces}", "café\ttab", "bad \udcff byte", "../up", "ProfilerStep#x"]


def test_odd_names_give_a_valid_trace_with_our_names_intact(warned, monkeypatch):
    monkeypatch.setenv("RUN_NAME", " ".join(ODD_NAMES))
    profiler = Profiler(cyclic_schedule(), trace_handlers=JSONTraceHandler(), torch_prof_with_stack=True)
    scope = {"torch": torch}
    exec(compile("def frame(): torch.ones(1).erf()", 'a "file" \\ é.py', "exec"), scope)

    def mark(number):
        scope["frame"]()
        for name in ODD_NAMES:
            with profiler.marker(name), torch.profiler.record_function(name.replace("\udcff", "")):
                pass

    fit(profiler, each=mark)

    [folder] = Path().iterdir()
    [path] = trace_paths(folder)
    intact = {name.replace("\udcff", "\\udcff") for name in ODD_NAMES}
    assert {name.strip("()") for name in names(path, "marker")} == intact
    assert "aten::erf" in names(path) and traced_steps(folder) == [[1, 2, 3, 4]] and not warned
    assert read_json(folder / "traces/merged_trace.json")
    assert {row["name"] for row in report(folder)["streams"]["train"]["markers"]} == intact


def test_counters_take_tensors_and_leave_out_what_is_no_number():
    values = {"tensor": torch.tensor(2.5), "nan": float("nan"), "many": torch.ones(3), "text": "x", 7: 1}
    profiler = Profiler(cyclic_schedule(), trace_handlers=JSONTraceHandler("run/traces"), folder="run")
    fit(profiler, each=lambda _: profiler.marker("mine").counter(values))
    for events in (read_json(*trace_paths("run"))["traceEvents"], read_json("run/traces/merged_trace.json")):
        assert [e["args"] for e in events if e["name"] == "mine"] == [{"tensor": 2.5, "7": 1}] * 4


def test_a_system_counter_that_fails_leaves_the_others_and_comes_back(warned, monkeypatch):
    working = psutil.net_io_counters
    monkeypatch.setattr(psutil, "net_io_counters", lambda: 1 / 0)
    repair = {6: lambda: monkeypatch.setattr(psutil, "net_io_counters", working)}
    fit(Profiler(EVERY_THIRD, sys_prof_net=True, sys_prof_memory=True, folder="run"), at=repair)
    assert len(warned) == 1 and "network" in warned.pop()
    first, _, last = ({e["name"] for e in read_json(path)["traceEvents"]} for path in trace_paths("run"))
    assert "memory/process" in first and "network" not in first and "network" in last


@pytest.mark.parametrize("misbehave", [lambda: 1 / 0, lambda: "nonsense"], ids=["raises", "returns nonsense"])
def test_a_schedule_that_fails_is_switched_off_until_it_is_replaced(warned, misbehave):
    asked = []

    def schedule(state):
        asked.append(state)
        return ProfilerAction.ACTIVE if len(asked) < 3 else misbehave()

    profiler = fit(fit(Profiler(schedule, folder="run")))
    assert len(warned) == 1 and "the schedule" in warned.pop() and len(asked) == 3
    assert traced_steps("run") == [[0, 1]] and steps() == 18
    profiler.schedule = cyclic_schedule(active=1)
    fit(profiler)
    assert traced_steps("run") == [[0, 1], [19]]


@pytest.mark.parametrize("method", ["process_duration_event", "process_chrome_json_trace_file"])
def test_a_handler_that_raises_is_switched_off_and_its_twin_is_not(warned, method):
    class Counting(TraceHandler):
        def __init__(self, divisor):
            self.calls, self.divisor = 0, divisor

    def count(self, *args, **kwargs):
        self.calls += 1
        return 1 / self.divisor

    setattr(Counting, method, count)
    bad, good = Counting(0), Counting(1)
    profiler = fit(Profiler(EVERY_THIRD, [bad, good], folder="run"))
    in_first_call = good.calls
    fit(profiler)
    assert len(warned) == bad.calls == 1 and "Counting" in warned.pop()
    assert good.calls == 2 * in_first_call >= 6


def test_marker_names_are_bounded(warned):
    profiler = Profiler(trace_streams=[], folder="run")

    def mark(step):
        for number in range(400):
            with profiler.marker(f"{step}/{number}"):
                pass

    fit(profiler, each=mark)
    rows = report()["streams"]["train"]["markers"]
    assert len(warned) == 1 and len(rows) == 1001 and sum(row["count"] for row in rows) == 3600


def test_concurrent_calls_of_an_async_marker_each_have_their_own_time(clock):
    profiler = Profiler(cyclic_schedule(), folder="run")

    @profiler.marker("request")
    async def request(answered):
        await answered.wait()

    async def step():
        answered = asyncio.Event()
        requests = asyncio.gather(*(request(answered) for _ in range(8)))
        await asyncio.sleep(0)
        clock.advance(50)
        answered.set()
        await requests

    fit(profiler, 5, each=lambda _: asyncio.run(step()))
    [row] = report()["streams"]["train"]["markers"]
    assert (row["count"], round(row["min_s"], -1), round(row["max_s"], -1)) == (40, 50, 50)


def test_another_thread_cannot_end_a_phase_of_the_loop(clock):
    profiler = Profiler(trace_streams=[], folder="run")

    def each(number):
        with profiler.marker("optimizer") as marker:
            stranger = threading.Thread(target=marker.finish)
            stranger.start()
            stranger.join()
            clock.advance(100)

    fit(profiler, 3, each=each)
    assert round(report()["streams"]["train"]["phases"]["optimizer"]["total_s"], -2) == 300
