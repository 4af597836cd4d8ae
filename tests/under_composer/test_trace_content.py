import time

import psutil
from composer.algorithms import GradientClipping
from composer.callbacks import SpeedMonitor

from composer_loopprof import Profiler, cyclic_schedule, load
from tests.support.composer_job import At, trainer
from tests.support.traces import names, read_json, spans, trace_paths, with_parents


def events(phase):
    [path] = trace_paths("run")
    return [event for event in read_json(path)["traceEvents"] if event["ph"] == phase]


def test_operators_lie_in_phases_and_callbacks_and_those_in_steps():
    callbacks = [SpeedMonitor(), At("batch_end", lambda state: state.loss.detach().erf())]
    trainer(
        Profiler(cyclic_schedule()), callbacks=callbacks, algorithms=[GradientClipping("norm", 1.0)]
    ).fit()
    [path] = trace_paths("run")
    parents = {span["name"]: around for span, around in with_parents(path)}

    step, *_, phase, module = parents["aten::tanh"]
    assert (step, phase, module) == ("ProfilerStep#4", "forward", "(model)")
    assert parents["aten::stack"][0] == "ProfilerStep#4"
    assert parents["data"] == ["ProfilerStep#4"]
    assert parents["aten::erf"] == ["ProfilerStep#4", "At.batch_end"]
    assert "backward" in parents["AddmmBackward0"]
    assert {"data", "to_device", "forward", "loss", "backward", "optimizer", "metrics"} <= set(parents)
    ran = set(names(path, "callback"))
    assert {"SpeedMonitor.batch_end", "GradientClipping.after_train_batch"} <= ran
    assert not {"SpeedMonitor.before_forward", "GradientClipping.before_forward"} & ran


def test_system_counters_are_in_their_units_and_on_the_steps_clock():
    flags = {"sys_prof_memory": True, "sys_prof_disk": True, "sys_prof_net": True}
    wait = At("batch_end", lambda _: time.sleep(0.03))
    trainer(
        Profiler(cyclic_schedule(), sys_prof_stats_thread_interval_seconds=0.01, **flags), callbacks=[wait]
    ).fit()

    last = {event["name"]: event["args"] for event in events("C")}
    assert 0 <= last["cpu"]["cpu_percent"] <= 100
    assert 0.5 < last["memory/process"]["rss_gb"] * 1e9 / psutil.Process().memory_info().rss < 2
    assert set(last["network"]) == {"sent_mb_per_s", "recv_mb_per_s"}
    assert ("disk" in last) == bool(psutil.disk_io_counters())
    steps = [span for span in spans(trace_paths("run")[0]) if span["name"].startswith("ProfilerStep#")]
    assert any(steps[0]["ts"] < event["ts"] < steps[-1]["ts"] for event in events("C"))


def test_every_form_of_marker():
    profiler = Profiler(cyclic_schedule())

    @profiler.marker("decorated")
    def double(number):
        return 2 * number

    def use(state):
        with state.profiler.marker("block", categories=["mine"]):
            assert double(4) == 8
        marker = state.profiler.marker("by hand")
        marker.start()
        marker.finish()
        marker.instant()
        marker.counter({"batch": int(state.timestamp.batch)})

    trainer(profiler, callbacks=[At("batch_start", use)]).fit()

    parents = {span["name"]: around for span, around in with_parents(trace_paths("run")[0])}
    assert parents["decorated"] == ["ProfilerStep#4", "At.batch_start", "block"]
    assert "by hand" in parents
    assert len([event for event in events("i") if event["name"] == "by hand"]) == 4
    assert [event["args"]["batch"] for event in events("C") if event["name"] == "by hand"] == [1, 2, 3, 4]
    rows = load("run").to_dict()["streams"]["train"]["markers"]
    assert {row["name"]: row["count"] for row in rows} == {"block": 6, "decorated": 6, "by hand": 6}


def test_the_report_has_the_top_operators_by_phase():
    trainer(Profiler(cyclic_schedule())).fit()
    operators = load("run").to_dict()["streams"]["train"]["operators"]
    counts = {(row["phase"], row["name"]): row["count"] for row in operators}
    assert counts["forward", "aten::addmm"] == 8
    assert not any(phase == "forward" and "Backward" in name for phase, name in counts)
