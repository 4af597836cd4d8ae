"""The real TensorBoard and the real Perfetto, on what a real job leaves."""

import time

import torch
from pytest import approx

from composer_loopprof import JSONTraceHandler, Profiler, cyclic_schedule, load
from tests.support.composer_job import At, loader, trainer
from tests.support.perfetto import perfetto
from tests.support.processes import tensorboard
from tests.support.torch_tb import loaded_runs, overview
from tests.support.traces import spans, trace_paths


def wait_in_the_loader(place):
    time.sleep({"data": 0.04, "forward": 0.06}.get(place, 0))


def test_tensorboard_shows_each_cycle_with_the_right_numbers():
    job = trainer(Profiler(cyclic_schedule(wait=1, active=4, repeat=0)), 12, wait_in_the_loader)
    job.fit()
    with tensorboard("run") as server:
        assert len(loaded_runs(server, 2)) == 2
        job.fit(duration="1ep")
        pages = [overview(server, run) for run in loaded_runs(server, 4)]
    assert [page["steps"] for page in pages] == [list(range(first, first + 4)) for first in (2, 8, 14, 20)]
    for page, path in zip(pages, trace_paths("run"), strict=True):
        waited = sum(span["dur"] for span in spans(path, "phase") if span["name"] == "data")
        stepped = sum(span["dur"] for span in spans(path) if span["name"].startswith("ProfilerStep#"))
        assert page["shares"]["DataLoader"] == approx(100 * waited / stepped, abs=0.5)


def test_tensorboards_dataloader_share_is_the_reports():
    trainer(Profiler(cyclic_schedule(warmup=0, active=8)), 8, wait_in_the_loader).fit()
    train = load("run").to_dict()["streams"]["train"]
    with tensorboard("run") as server:
        [run] = loaded_runs(server, 1)
        share = overview(server, run)["shares"]["DataLoader"]
    # The viewer knows only steps, and our own saving lies between them.
    assert share == approx(100 * train["phases"]["data"]["mean_s"] / train["step"]["mean_s"], abs=3)
    assert share > 15


def test_perfetto_imports_traces_without_errors():
    flags = {"torch_prof_with_stack": True, "torch_prof_record_shapes": True, "sys_prof_memory": True}
    # The calls of the sampler's thread would make the trace several times as large.
    profiler = Profiler(cyclic_schedule(active=2), JSONTraceHandler(), sample_stacks=False, **flags)
    crossing = profiler.marker('from "one" step into the next')

    def mark(state):
        crossing.finish()
        with torch.profiler.record_function("mine"):
            crossing.start()
        crossing.instant()
        crossing.counter({"loss": state.loss})

    trainer(profiler, callbacks=[At("batch_end", mark)], eval_dataloader=loader(2), eval_interval="2ba").fit()
    [path] = trace_paths("run")
    with perfetto() as open_trace:
        trace = open_trace(path)
        assert trace.errors() == {}
        assert trace.count("slice where dur >= 0") >= len(spans(path))
        assert trace.count("slice where name like 'ProfilerStep#%'") == 2
        merged = open_trace("run/traces/merged_trace.json")
        assert merged.errors() == {}
        assert merged.count("slice where name = 'event/batch' and dur > 0") == 2
