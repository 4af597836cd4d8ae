"""What the report makes of planted samples."""

import csv
import io
import json
import threading
from pathlib import Path

import pytest
import torch
from msgspec import msgpack
from torch.utils.data import DataLoader

from composer_loopprof import Profiler, ProfilerAction, compare
from composer_loopprof.record.collectors import stacks
from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk
from tests.views.page.reading import page_of

from . import jobs
from .jobs import Rows, compute, hot_lines, line, train, wait
from .planted import Slow, with_a_worker

BATCHES = [torch.ones(4)] * 20
pytestmark = pytest.mark.usefixtures("planted")


def test_a_line_has_its_phase_source_call_and_waiting(profiler):
    report = train(profiler, DataLoader(Rows(wait, 0.02)), lambda step: compute(0.02))
    waits, computes = hot_lines(report, function="wait")[0], hot_lines(report, function="compute")[0]
    assert (
        waits.items()
        >= {"phase": "data", "process": "loop", "line": line("wait"), "calls": "time.sleep"}.items()
    )
    assert computes.items() >= {"phase": "other", "file": jobs.__file__, "line": line("compute")}.items()
    assert (computes["calls"], computes["source"]) == ("numpy.sort", "np.sort(values)  # line: compute")
    seconds = [row[key] for row in (waits, computes) for key in ("seconds", "waiting_s")]
    assert seconds == pytest.approx([0.4, 0.4, 0.4, 0], rel=0.001)


def test_one_slow_call_is_no_longer_than_its_step_and_is_shown_in_it(profiler, monkeypatch):
    def body(step):
        compute(0.01)
        if step == 10:
            wait(0.25)

    monkeypatch.setattr("tests.sampling.planted.INTERVAL_S", 0.3)
    report = train(profiler, BATCHES * 4, body)
    [row], [slowest, *_] = hot_lines(report, function="wait"), report["streams"]["train"]["slowest_steps"]
    assert row["samples"] == 1 and 0.25 <= row["seconds"] <= slowest["seconds"]
    assert (slowest["step"], slowest["where"]["line"]) == (10, line("wait"))
    shown = page_of(profiler.summary().to_html())["streams"][0]["slowest_steps"][0]
    labels = shown["timeline"]["labels"]
    assert shown["lines"][0]["function"] == "wait" and ["other", "phase", "other"] in labels
    assert [f"jobs.py:{line('wait')} in wait", "line", "other"] in labels


def test_every_format_has_the_line_after_its_file_is_gone(profiler, loopprof):
    source = Path("slow.py").absolute()
    source.write_text("import time\ndef log(step):\n    time.sleep(Slow(0.02))  # =<b>\x1b[31m\n")
    exec(compile(source.read_text(), source, "exec"), names := {"__name__": "slow", "Slow": Slow})
    train(profiler, BATCHES, names["log"])
    source.unlink()
    text = loopprof("report", "run")[1]
    assert "slow.py:3 in log" in text and "time.sleep(Slow(0.02))  # =<b>" in text and "\x1b" not in text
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
    seconds = {
        name: {row["function"]: row["seconds"] for row in one["hot_lines"]} for name, one in streams.items()
    }
    assert seconds["train"] == pytest.approx({"compute": 0.32}, rel=0.001)
    assert seconds["eval"] == pytest.approx({"wait": 0.32}, rel=0.001)


def test_a_block_without_steps_on_another_thread_is_sampled(profiler):
    def work():
        with profiler:
            compute(0.3)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert hot_lines(profiler.summary().to_dict())[0]["line"] == line("compute")


def test_a_line_that_was_slow_only_at_start_up_is_no_gain_for_each_step():
    def body(step):
        compute(0.02)
        if step == 0 and starts_slowly:
            wait(0.5)

    for starts_slowly in (True, False):
        report = train(Profiler(folder="run", trace_streams=[], quiet=True), BATCHES, body)
        assert bool(hot_lines(report, line=line("wait"))) == starts_slowly
    changed = compare("run").to_dict()["streams"]["train"]["lines"]
    assert "wait" not in [row["function"] for row in changed]


def test_it_can_be_turned_off_in_yaml():
    Path("job.yaml").write_text("profiler:\n  sample_stacks: false\n")
    report = train(Profiler.from_yaml("job.yaml"), BATCHES, lambda step: wait(0.02))
    assert "hot_lines" not in report["streams"]["train"]
    assert any("sample_stacks=True" in sentence for sentence in report["not_checked"])


@pytest.mark.parametrize("wait_s", [0.03, 0.005])
def test_a_workers_line_counts_as_far_as_the_loop_waits_for_it(profiler, monkeypatch, wait_s):
    report = train(
        profiler, with_a_worker(BATCHES, compute, 0.03, wait_s, monkeypatch), lambda step: wait(0.02)
    )
    [row] = hot_lines(report, process="worker")
    assert (row["line"], row["phase"], row["calls"]) == (line("compute"), "data", "numpy.sort")
    assert row["seconds"] == pytest.approx(20 * wait_s, rel=0.001)


def test_workers_that_sent_no_sample_are_said_to_be_unseen(profiler, monkeypatch):
    """So it is with those that started before the profiler."""
    report = train(profiler, with_a_worker(BATCHES, wait, 0, 0.03, monkeypatch))
    assert not hot_lines(report, process="worker")
    assert any("workers of train" in sentence for sentence in report["not_checked"])


def test_the_time_spent_on_a_trace_does_not_age_the_run(planted):
    def second_step(state):
        return ProfilerAction.ACTIVE_AND_SAVE if state.timestamp.batch == 1 else ProfilerAction.SKIP

    profiler = Profiler(second_step, folder="run", quiet=True)
    began = []
    for _ in profiler.iterate(range(4)):
        recorder = profiler._recorder
        # A cycle reads these as it starts and as it ends.
        recorder.recording.tracer.read_counters = lambda: planted.advance(500) or {}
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
    assert hot_lines(report, function="wait")[0]["seconds"] == pytest.approx(0.4, rel=0.001)
