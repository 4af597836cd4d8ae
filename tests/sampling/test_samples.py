"""What the samples say."""

import csv
import io
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec import msgpack
from torch.utils.data import DataLoader

from composer_loopprof import Profiler, ProfilerAction, compare, load
from composer_loopprof.record.collectors import stacks
from composer_loopprof.record.sampling.thread import Patience, interval_s
from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk
from tests.support import sampled_loops
from tests.support.sampled_loops import LOOPS, lasting, sampled_share

from . import jobs
from .jobs import Rows, compute, line, train, wait

ROOT = Path(__file__).parents[2]
BATCHES = [torch.ones(4)] * 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells computing from waiting")


def hot_lines(report, **wanted):
    return [row for row in report["streams"]["train"]["hot_lines"] if wanted.items() <= row.items()]


def python(*arguments):
    program = (
        f"import sys, runpy; sys.path.insert(0, {str(ROOT)!r}); runpy._run_module_as_main(sys.argv.pop(1))"
    )
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], check=True, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", LOOPS)
def test_python_between_operators_gets_its_share(profiler, name):
    # A plain thread gives it none in the first two. benchmarks/sampling.py holds the share to 10 points.
    timed = sampled_loops.run(name, profiler.iterate(lasting(1.5)))
    assert sampled_share(profiler.summary()) == pytest.approx(timed, abs=0.3)


@on_linux
def test_code_that_lets_go_of_the_gil_only_for_instants_keeps_its_share(profiler):
    names, values = np.array([f"name{number}" for number in range(15_000)], object), np.ones(600)

    def look_up():
        for _ in range(60):
            names == "name"  # noqa: B015 - holds the GIL
            values + values  # lets go of it for a microsecond

    timed_s = 0.0
    for _ in profiler.iterate(lasting(2)):
        began = time.perf_counter()
        look_up()
        timed_s += time.perf_counter() - began
        sampled_loops.operators(sampled_loops.LARGE, 2)
    report = profiler.summary().to_dict()
    assert sum(row["seconds"] for row in hot_lines(report, function="look_up")) > 0.7 * timed_s


@pytest.mark.parametrize(
    ("late_s", "cpu_s", "switch_us"),
    [
        pytest.param(0.0001, 0.005, 2, id="costly but prompt samples stay exact"),
        pytest.param(0.005, 0.0001, 11, id="late ones stop spinning"),
        pytest.param(0.005, 0.005, 301, id="late and costly ones wake seldom"),
    ],
)
def test_exactness_is_given_up_only_as_far_as_needed(late_s, cpu_s, switch_us):
    patience = Patience()
    for _ in range(100):
        patience.waited(late_s, cpu_s)
    assert patience.switch_us == switch_us


@pytest.mark.skipif(not sampled_loops.CAN_REFUSE_PTRACE, reason="needs seccomp")
def test_it_needs_no_ptrace():
    python(sampled_loops.__name__, "a long C call that holds the GIL", "1", "run", "refuse")
    assert sampled_share(load("run")) > 0.3


@on_linux
def test_a_line_has_its_phase_source_call_and_waiting(profiler):
    report = train(profiler, DataLoader(Rows(wait, 0.02)), lambda step: compute(0.02))
    waits, computes = hot_lines(report, function="wait")[0], hot_lines(report, function="compute")[0]
    assert (
        waits.items()
        >= {"phase": "data", "process": "loop", "line": line("wait"), "calls": "time.sleep"}.items()
    )
    assert computes.items() >= {"phase": "other", "file": jobs.__file__, "line": line("compute")}.items()
    assert (computes["calls"], computes["source"]) == ("numpy.sort", "np.sort(VALUES)  # line: compute")
    assert waits["waiting_s"] > 0.8 * waits["seconds"] and computes["waiting_s"] < 0.2 * computes["seconds"]
    phases = report["streams"]["train"]["phases"]
    for name, phase in phases.items():
        assert sum(row["seconds"] for row in hot_lines(report, phase=name)) <= 1.001 * phase["total_s"]


@on_linux
def test_a_long_call_that_holds_the_gil_computes(profiler):
    def add_up(step):
        return sum(range(8_000_000 * (step % 4 == 3)))

    (row,) = hot_lines(train(profiler, BATCHES, add_up), function="add_up")
    assert row["waiting_s"] < 0.3 * row["seconds"]


def test_every_format_has_the_line_after_its_file_is_gone(profiler, loopprof):
    source = Path("slow.py").absolute()
    source.write_text("import time\ndef log(step):\n    time.sleep(0.02)  # =<b>\x1b[31m\n")
    exec(compile(source.read_text(), source, "exec"), names := {"__name__": "slow"})
    train(profiler, BATCHES, names["log"])
    source.unlink()
    text = loopprof("report", "run")[1]
    assert "slow.py:3 in log" in text and "time.sleep(0.02)  # =<b>" in text and "\x1b" not in text
    assert hot_lines(json.loads(loopprof("report", "run", "--format", "json")[1]))[0]["line"] == 3
    rows = csv.DictReader(io.StringIO(loopprof("report", "run", "--format", "csv")[1]))
    first = next(row for row in rows if row["kind"] == "loop_line")
    assert first["name"].startswith(f"{source}:3 in log: time.sleep") and first["event"] == "time.sleep"


def test_an_evaluation_inside_a_step_keeps_its_own_samples(profiler):
    def evaluate(step):
        compute(0.04)
        for _ in profiler.iterate(range(2), stream="eval"):
            wait(0.02)

    streams = train(profiler, BATCHES[:8], evaluate)["streams"]
    functions = {name: {row["function"] for row in stream["hot_lines"]} for name, stream in streams.items()}
    assert (
        "compute" in functions["train"] - functions["eval"]
        and "wait" in functions["eval"] - functions["train"]
    )


def test_a_block_without_steps_on_another_thread_is_sampled(profiler):
    def work():
        with profiler:
            compute(0.3)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert hot_lines(profiler.summary().to_dict())[0]["line"] == line("compute")


def test_a_line_that_was_slow_only_at_start_up_is_no_gain_for_each_step(often):
    def body(step):
        time.sleep(0.02)
        if step == 0 and starts_slowly:
            wait(0.5)

    for starts_slowly in (True, False):
        report = train(Profiler(folder="run", trace_streams=[], quiet=True), BATCHES, body)
        assert bool(hot_lines(report, line=line("wait"))) == starts_slowly
    changed = compare("run").to_dict()["streams"]["train"]["lines"]
    assert "wait" not in [row["function"] for row in changed]


def test_it_can_be_turned_off_in_yaml():
    Path("job.yaml").write_text("profiler:\n  sample_stacks: false\n")
    threads = []
    report = train(
        Profiler.from_yaml("job.yaml"), BATCHES, lambda step: threads.extend(threading.enumerate())
    )
    assert not [thread for thread in threads if "sampler" in thread.name]
    assert "hot_lines" not in report["streams"]["train"]
    assert any("sample_stacks=True" in sentence for sentence in report["not_checked"])


@pytest.mark.parametrize("is_persistent", [False, True])
def test_forked_workers_are_sampled_in_every_call(often, is_persistent):
    loader = DataLoader(Rows(compute, 0.03), num_workers=2, persistent_workers=is_persistent)
    for folder in ("first", "second"):
        report = train(Profiler(folder=folder, trace_streams=[]), loader)
        top = hot_lines(report, process="worker")[0]
        assert (top["line"], top["phase"], top["calls"]) == (line("compute"), "data", "numpy.sort")
        assert top["seconds"] <= 1.001 * report["streams"]["train"]["phases"]["data"]["total_s"]


def test_workers_are_sampled_under_the_other_start_methods():
    python(jobs.__name__, "spawn", "persistent", "forkserver", "new")
    for method in ("spawn", "forkserver"):
        assert hot_lines(load(method).to_dict(), process="worker")[0]["line"] == line("compute")


def test_work_that_the_loop_does_not_wait_for_does_not_count(profiler):
    report = train(profiler, DataLoader(Rows(wait, 0.02), num_workers=1), lambda step: compute(0.05))
    data_s = report["streams"]["train"]["phases"]["data"]["total_s"]
    assert sum(row["seconds"] for row in hot_lines(report, process="worker")) <= 1.001 * data_s
    assert hot_lines(report)[0]["line"] == line("compute")


def test_workers_that_started_before_the_profiler_are_said_to_be_unseen(profiler):
    loader = DataLoader(Rows(wait, 0.03), num_workers=1, persistent_workers=True)
    next(iter(loader))
    report = train(profiler, loader)
    assert not hot_lines(report, process="worker")
    assert any("workers of train" in sentence for sentence in report["not_checked"])


def test_a_week_has_few_samples():
    age, count = 0.0, 0
    while age < 7 * 24 * 3600:
        age, count = age + interval_s(age), count + 1
    assert count < 20_000


def test_the_time_spent_on_a_trace_does_not_age_the_run(clock):
    def second_step(state):
        return ProfilerAction.ACTIVE_AND_SAVE if state.timestamp.batch == 1 else ProfilerAction.SKIP

    profiler = Profiler(second_step, folder="run", quiet=True)
    began = []
    for _ in profiler.iterate(range(4)):
        recorder = profiler._recorder
        # A cycle reads these as it starts and as it ends.
        recorder.recording.tracer.read_counters = lambda: clock.advance(500) or {}
        began.append(recorder.collector(stacks.StackSampler)._thread.began)
    assert round(began[-1] - began[0], -2) == 1000


def test_ever_new_stacks_are_cut_down_to_their_line(profiler, monkeypatch):
    monkeypatch.setattr(stacks, "MOST_WHOLE_STACKS", 3)

    def nested(depth):
        return nested(depth - 1) if depth else wait(0.02)

    report = train(profiler, BATCHES, lambda step: nested(5 * step))
    [record] = Path("run").rglob("*.record")
    stored = [msgpack.decode(stack) for chunk in frames.read(record, Chunk) for stack in chunk.packed_stacks]
    assert sum(len(stack) > 3 for stack in stored) <= 3
    assert hot_lines(report, function="wait")[0]["seconds"] > 0.3
