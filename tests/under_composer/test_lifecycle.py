"""Resumes, reruns, checkpoints and unusual sequences of events."""

import copy
import gc
import pickle
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from composer import Event
from pytest import approx

from composer_loopprof import JSONTraceHandler, Profiler, cyclic_schedule, load
from tests.support.composer_job import At, loader, trainer
from tests.support.traces import assert_nested, trace_paths, traced_steps

SHORT = cyclic_schedule(warmup=1, active=2)


def train_stream(**choice):
    return load("run", **choice).to_dict()["streams"]["train"]


def weights(job):
    return torch.cat([parameter.detach().flatten() for parameter in job.state.model.parameters()])


def test_weights_are_bit_identical_with_and_without_the_profiler():
    def trained(profiler):
        batches = loader(9, shuffle=True)
        job = trainer(profiler, train_dataloader=batches, max_duration="3ep", eval_dataloader=loader(2))
        job.fit()
        return weights(job), torch.get_rng_state()

    profiler = Profiler(cyclic_schedule(active=2, repeat=0), JSONTraceHandler(), torch_prof_with_stack=True)
    assert all(map(torch.equal, trained(profiler), trained(None)))
    assert len(trace_paths("run")) == 9


@pytest.mark.parametrize("resume", [{"load_path": "saved/latest-rank0.pt"}, {"autoresume": True}], ids=str)
@pytest.mark.parametrize("sized", [True, False])
def test_resume_in_mid_epoch(clock, resume, sized, warned):
    def job(duration, **arguments):
        batches = loader(10, lambda _: clock.advance(100), sized=sized)
        saving = {"save_folder": "saved", "save_interval": "4ba", "save_overwrite": True}
        return trainer(
            Profiler(SHORT), train_dataloader=batches, max_duration=duration, **saving, **arguments
        )

    job("4ba").fit()
    job("20ba", **resume).fit()

    assert traced_steps("run") == [[1, 2], [5, 6], [11, 12]]
    train = train_stream()
    assert train["steps"] == 20 and not warned
    assert train["phases"]["data"]["total_s"] == approx(2000, rel=0.01)
    assert load("run").to_dict()["run"]["attempts"] == 2


def test_two_experiments_from_one_checkpoint_are_two_runs():
    def job(name, **arguments):
        trainer(Profiler(folder="run", trace_streams=[]), run_name=name, **arguments).fit()

    job("first", save_folder="saved", max_duration="3ba")
    for name in ("continued", "variant"):
        job(name, load_path="saved/latest-rank0.pt", max_duration="6ba")
    assert (train_stream(run=1)["steps"], train_stream(run=2)["steps"]) == (6, 3)


def test_second_fit_then_eval():
    job = trainer(Profiler(SHORT), 8, max_duration="4ba", eval_dataloader=loader(4), eval_interval=0)
    job.fit()
    job.fit(duration="12ba")
    job.eval()
    traces = load("run").to_dict()["traces"]
    expected = [("train", [1, 2]), ("train", [5, 6]), ("train", [9, 10]), ("eval", [1, 2])]
    assert [(trace["stream"], trace["steps"]) for trace in traces] == expected
    assert train_stream()["steps"] == 16


def test_a_profiler_is_reused_in_a_new_trainer():
    profiler = Profiler(SHORT)
    for name, batches in (("first", 4), ("second", 5)):
        trainer(profiler, batches, run_name=name, callbacks=[At("batch_end", id)]).fit()
        train = load(name).to_dict()["streams"]["train"]
        assert train["steps"] == batches and traced_steps(name) == [[1, 2]]
        assert [row["count"] for row in train["callbacks"] if row["name"] == "At"] == [batches]
    assert profiler.summary().to_dict()["run"]["name"] == "second"


@pytest.mark.parametrize("folder", [None, "run/flat"])
def test_a_second_run_in_a_folder_keeps_the_first(folder):
    def run(batches):
        trainer(Profiler(SHORT, JSONTraceHandler(), torch_prof_folder=folder), batches).fit()

    run(4)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    run(5)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert (train_stream(run=1)["steps"], train_stream()["steps"]) == (4, 5)
    first, second = (load("run", run=number).to_dict()["traces"] for number in (1, 2))
    assert len(first) == len(second) == 1 and first[0]["path"] != second[0]["path"]
    assert "1 other run" in str(load("run"))


def test_overwrite_replaces_the_files():
    for _ in range(2):
        trainer(Profiler(SHORT, JSONTraceHandler(overwrite=True), torch_prof_overwrite=True)).fit()
    assert len(trace_paths("run")) == 1 and len(list(Path("run/traces").glob("*.json"))) == 2


@pytest.mark.parametrize(("saved_with", "loaded_with"), [(True, False), (False, True)])
def test_checkpoints_know_nothing_of_the_profiler(saved_with, loaded_with, recwarn):
    first = trainer(Profiler() if saved_with else None, save_folder="saved", save_interval="3ba")
    first.fit()
    assert b"loopprof" not in Path("saved/ep0-ba3-rank0.pt").read_bytes()
    second = trainer(Profiler() if loaded_with else None, load_path="saved/ep0-ba3-rank0.pt")
    second.fit()
    assert torch.equal(weights(first), weights(second))
    assert not [warning for warning in recwarn if "not in the state_dict" in str(warning.message)]


def test_what_we_wrap_still_pickles_and_copies_in_mid_run():
    copies = []

    def save(state):
        copies.append(copy.deepcopy(state.optimizers[0]))
        assert b"loopprof" not in pickle.dumps((state.device, state.optimizers[0], state.model.net))

    trainer(Profiler(), 2, callbacks=[At("batch_end", save)]).fit()
    assert len(copies) == 2


@pytest.mark.parametrize("fired_from", ["callback", "model"])
@pytest.mark.parametrize(
    "event", [Event.BEFORE_FORWARD, Event.AFTER_BACKWARD, Event.BATCH_END, Event.EPOCH_START, Event.EVAL_END]
)
def test_stray_events_leave_the_steps_right(event, fired_from, warned):
    busy = []

    def fire(place):
        if place == "loss" and not busy:
            busy.append(True)
            job.engine.run_event(event)
            busy.pop()

    extra = [At("after_loss", lambda _: fire("loss"))] if fired_from == "callback" else []
    job = trainer(Profiler(SHORT, JSONTraceHandler()), on=str if extra else fire, callbacks=extra)
    job.fit()
    assert train_stream()["steps"] == 6 and traced_steps("run") == [[1, 2]] and not warned
    assert_nested(*trace_paths("run"))


def test_an_algorithm_that_repeats_the_forward_and_backward_passes():
    from composer.algorithms import SAM

    trainer(Profiler(SHORT), algorithms=[SAM()]).fit()
    assert train_stream()["steps"] == 6 and traced_steps("run") == [[1, 2]]
    assert_nested(*trace_paths("run"))


def test_a_callback_may_run_an_evaluation(clock):
    batches = loader(3, lambda _: clock.advance(100))
    job = trainer(Profiler(SHORT), callbacks=[At("epoch_end", lambda _: job.eval(batches))])
    job.fit()
    streams = load("run").to_dict()["streams"]
    assert (streams["eval"]["steps"], streams["eval"]["wall_s"]) == (3, approx(300, rel=0.05))
    assert streams["train"]["steps"] == 6 and streams["train"]["wall_s"] < 50


def test_nothing_is_left_running_or_alive():
    children = set(psutil.Process().children())
    profiler = Profiler()
    job = trainer(profiler)
    job.fit()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("loopprof")]
    assert set(psutil.Process().children()) <= children
    assert not torch.autograd._profiler_enabled()
    alive = weakref.ref(job)
    del job
    gc.collect()
    assert alive() is None
