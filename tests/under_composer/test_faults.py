"""Whatever goes wrong with the profiler, training goes on, with one warning."""

import errno
import shutil
import threading
from pathlib import Path

import psutil
import pytest
import torch
from composer.loggers import LoggerDestination

from composer_loopprof import JSONTraceHandler, Profiler, ProfilerAction, TraceHandler, cyclic_schedule, load
from tests.support.composer_job import At, trainer
from tests.support.processes import wait_for
from tests.support.traces import assert_nested, names, read_json, trace_paths, traced_steps

EVERY_THIRD = cyclic_schedule(warmup=1, active=2, repeat=0)


def at_batch(number, action, event="batch_start"):
    return At(event, lambda state: state.timestamp.batch == number and action())


def fit(profiler, batches=9, **arguments):
    job = trainer(profiler, batches, **arguments)
    job.fit()
    assert job.state.timestamp.batch == batches


@pytest.mark.parametrize("error", [RuntimeError("mine"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_an_exception_in_mid_cycle_passes_and_leaves_a_partial_trace(error, warned):
    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        fit(Profiler(), callbacks=[at_batch(3, fail, "after_forward")])
    assert raised.value is error and error.__context__ is None and not warned
    report = load("run").to_dict()
    assert [(trace["steps"], trace["partial"]) for trace in report["traces"]] == [([1, 2, 3], True)]
    assert report["streams"]["train"]["steps"] == 3
    assert_nested(*trace_paths("run"))


def test_a_folder_that_cannot_be_made(warned):
    Path("file").touch()
    profiler = Profiler(EVERY_THIRD, folder="file/run")
    fit(profiler)
    assert len(warned) == 1 and "cannot write to file/run" in warned[0]
    assert profiler.summary().to_dict()["streams"]["train"]["steps"] == 9


def test_a_folder_that_is_removed(warned):
    fit(Profiler(EVERY_THIRD), callbacks=[at_batch(1, lambda: shutil.rmtree("run"))])
    assert len(warned) == 1 and "cannot write to run" in warned[0]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk(warned):
    def fill():
        [record] = Path("run/loopprof").glob("*.record")
        record.unlink()
        record.symlink_to("/dev/full")

    fit(Profiler(EVERY_THIRD), callbacks=[at_batch(1, fill, "batch_end")])
    assert len(warned) == 1 and f"Errno {errno.ENOSPC}" in warned[0]


def test_an_upload_that_fails(warned):
    class Broken(LoggerDestination):
        def upload_file(self, *args, **kwargs):
            raise ConnectionError("no route")

    fit(Profiler(EVERY_THIRD), loggers=[Broken()])
    assert len(warned) == 1 and "no route" in warned[0]
    assert len(trace_paths("run")) == 3


def test_a_killed_helper_is_replaced_and_its_trace_is_finished_by_the_report(warned):
    earlier = set(psutil.Process().children())

    def freeze_helper():
        [helper] = wait_for(lambda: set(psutil.Process().children()) - earlier)
        helper.suspend()
        frozen.append(helper)

    def kill_helper():
        wait_for(lambda: list(Path("run").rglob("*.job")))
        frozen[0].kill()

    frozen = []
    fit(Profiler(EVERY_THIRD), callbacks=[at_batch(1, freeze_helper), at_batch(5, kill_helper)])
    assert len(warned) <= 1
    assert sorted(trace["steps"] for trace in load("run").to_dict()["traces"]) == [[1, 2], [4, 5], [7, 8]]
    assert set(psutil.Process().children()) <= earlier and not list(Path("run").rglob("*.job"))


@pytest.mark.parametrize("starts_at", [0, 2], ids=["before ours", "inside ours"])
def test_another_session_is_unharmed(warned, starts_at):
    other = torch.profiler.profile()
    start = At("fit_start", lambda _: other.start()) if starts_at == 0 else at_batch(starts_at, other.start)
    fit(Profiler(EVERY_THIRD), callbacks=[start])
    other.stop()
    assert sum(event.name == "aten::tanh" for event in other.events()) == 9 - starts_at
    assert len(warned) == 1 and "markers only" in warned[0]
    assert traced_steps("run") == [[1, 2], [4, 5], [7, 8]]


def test_another_session_with_torchs_own_schedule_is_unharmed(warned):
    counts = []
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=2, active=2, repeat=2),
        on_trace_ready=lambda other: counts.append(sum(e.name == "aten::tanh" for e in other.events())),
    ) as other:
        fit(Profiler(EVERY_THIRD), 12, callbacks=[At("batch_end", lambda _: other.step())])
    assert counts == [2, 2] and len(warned) == 1


ODD_NAMES = ['say "hi"', "back\\slash", "{braces}", "café\ttab", "bad \udcff byte", "../up", "ProfilerStep#x"]


def test_odd_names_give_a_valid_trace_with_our_names_intact(warned):
    profiler = Profiler(trace_handlers=JSONTraceHandler(), torch_prof_with_stack=True)
    scope = {"torch": torch}
    exec(compile("def frame(): torch.ones(1).erf()", 'a "file" \\ é.py', "exec"), scope)

    def mark(state):
        scope["frame"]()
        for name in ODD_NAMES:
            with profiler.marker(name), torch.profiler.record_function(name.replace("\udcff", "")):
                pass

    run_name = " ".join(ODD_NAMES)
    fit(profiler, run_name=run_name, callbacks=[At("batch_end", mark)])

    [folder] = Path().iterdir()
    [path] = trace_paths(folder)
    intact = {name.replace("\udcff", "\\udcff") for name in ODD_NAMES}
    assert {name.strip("()") for name in names(path, "marker")} == intact
    assert "aten::erf" in names(path) and traced_steps(folder) == [[1, 2, 3, 4]] and not warned
    assert read_json(folder / "traces/merged_trace.json")
    assert {row["name"] for row in load(folder).to_dict()["streams"]["train"]["markers"]} == intact


def test_counters_take_tensors_and_leave_out_what_is_no_number(warned):
    values = {"tensor": torch.tensor(2.5), "nan": float("nan"), "many": torch.ones(3), "text": "x", 7: 1}
    count = At("batch_end", lambda state: state.profiler.marker("mine").counter(values))
    fit(Profiler(trace_handlers=JSONTraceHandler()), callbacks=[count])
    for events in (read_json(*trace_paths("run"))["traceEvents"], read_json("run/traces/merged_trace.json")):
        assert [e["args"] for e in events if e["name"] == "mine"] == [{"tensor": 2.5, "7": 1}] * 4


def test_a_system_counter_that_fails_leaves_the_others(warned, monkeypatch):
    monkeypatch.setattr(psutil, "net_io_counters", lambda: 1 / 0)
    fit(Profiler(sys_prof_net=True, sys_prof_memory=True))
    assert len(warned) == 1 and "network" in warned[0]
    assert "memory/process" in {event["name"] for event in read_json(*trace_paths("run"))["traceEvents"]}


@pytest.mark.parametrize("misbehave", [lambda: 1 / 0, lambda: "nonsense"], ids=["raises", "returns nonsense"])
def test_a_schedule_that_fails_is_switched_off(warned, misbehave):
    asked = []

    def schedule(state):
        asked.append(state)
        return ProfilerAction.ACTIVE if len(asked) < 3 else misbehave()

    fit(Profiler(schedule))
    assert len(warned) == 1 and "the schedule" in warned[0] and len(asked) == 3
    assert traced_steps("run") == [[0, 1]]
    assert load("run").to_dict()["streams"]["train"]["steps"] == 9


@pytest.mark.parametrize("method", ["process_duration_event", "process_chrome_json_trace_file", "batch_end"])
def test_a_handler_that_raises_is_switched_off(warned, method):
    class Good(TraceHandler):
        files = 0

        def process_chrome_json_trace_file(self, filepath):
            self.files += filepath.exists()

    failures, good = [], Good()
    bad = type("Bad", (TraceHandler,), {method: lambda *args, **kwargs: failures.append(1) or 1 / 0})
    fit(Profiler(EVERY_THIRD, [bad(), good]))
    assert len(warned) == len(failures) == 1 and "Bad" in warned[0]
    assert good.files == 3


def test_a_cycle_that_never_ends_is_cut(warned, monkeypatch):
    monkeypatch.setattr("composer_loopprof.record.tracer.MAX_CYCLE_STEPS", 4)
    fit(Profiler(lambda _: ProfilerAction.ACTIVE), 12)
    assert len(warned) == 1 and "limit" in warned[0]
    assert traced_steps("run") == [[0, 1, 2, 3]]


def test_marker_names_are_bounded(warned):
    def mark(state):
        for number in range(400):
            with state.profiler.marker(f"{state.timestamp.batch}/{number}"):
                pass

    fit(Profiler(trace_streams=[]), callbacks=[At("batch_end", mark)])
    rows = load("run").to_dict()["streams"]["train"]["markers"]
    assert len(warned) == 1 and len(rows) == 1001 and sum(row["count"] for row in rows) == 3600


def test_saves_that_come_too_fast_are_left_out(warned, monkeypatch):
    monkeypatch.setattr("composer_loopprof.store.saver.MAX_WAITING_CYCLES", 2)
    release = threading.Event()

    class Stuck(LoggerDestination):
        def upload_file(self, *args, **kwargs):
            release.wait(120)

    profiler = Profiler(cyclic_schedule(warmup=0, active=1, repeat=0))
    fit(profiler, loggers=[Stuck()], callbacks=[At("fit_end", lambda _: release.set())])
    assert len(warned) == 1 and "faster than they are saved" in warned[0]
    assert traced_steps("run") == [[0], [1]]
