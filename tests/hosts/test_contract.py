"""What must hold on every host."""

import copy
import pickle
import threading
from collections import Counter

import pytest
import torch

from composer_loopprof import Profiler, ProfilerAction, cyclic_schedule, load

from ..support import traces
from .jobs import TRAINERS, job_of
from .jobs.parts import BATCHES, EVAL_BATCHES, nothing
from .reading import callbacks, calls_and_seconds, phases, steps, streams

STEPS, EVAL_STEPS = 2 * BATCHES, 2 * EVAL_BATCHES


@pytest.fixture(params=["plain", *TRAINERS, "composer"])
def make_job(request):
    return job_of(request.param)


def run(job, profiler):
    job.attach(profiler)
    job.run()
    return job


def test_planted_delays_come_back_under_the_right_names(make_job, profiler, plant, clock):
    delays = {"data": 100, "forward": 200, "backward": 300, "optimizer": 400}
    job = make_job(plant(**delays, callback=500, eval_data=600, eval_forward=700))
    began = clock()
    run(job, profiler)
    elapsed = (clock() - began) / 1e9

    assert steps(profiler) == {"train": STEPS, job.eval_stream: EVAL_STEPS}
    expected = {**delays, "callbacks": 500} if job.slow_callback else delays
    assert phases(profiler) == {phase: STEPS * seconds for phase, seconds in expected.items()}
    assert phases(profiler, job.eval_stream) == {"data": 600 * EVAL_STEPS, "forward": 700 * EVAL_STEPS}
    if job.slow_callback:
        rows = callbacks(profiler)
        assert calls_and_seconds(rows[job.slow_callback]) == (STEPS, STEPS * 500)
        assert calls_and_seconds(rows["Note", job.slow_callback[1]]) == (STEPS, 0)
        assert sum(name.startswith("Note") for name, _ in rows) == 2, "hooks that do nothing have no rows"
    walls = {name: stream["wall_s"] for name, stream in streams(profiler).items()}
    planted = {"train": STEPS * sum(expected.values()), job.eval_stream: 1300 * EVAL_STEPS}
    assert walls == pytest.approx(planted, abs=50)
    assert sum(walls.values()) == pytest.approx(elapsed, abs=50)


def test_one_slow_step_is_named_by_the_hosts_count(make_job, profiler, clock):
    seen = Counter()

    def on(place):
        seen[place] += 1
        clock.advance(100 * (place == "forward" and seen[place] == 9))

    run(make_job(on), profiler)
    assert streams(profiler)["train"]["phases"]["forward"]["max_step"] == 8


def test_the_schedule_is_asked_once_before_each_step(make_job):
    asked = []

    def schedule(state):
        now = state.timestamp
        place = (now.epoch, now.batch, now.batch_in_epoch)
        asked.append((state.dataloader_label, *map(int, place)))
        return ProfilerAction.SKIP

    run(make_job(nothing), Profiler(schedule))
    expected = [("train", step // BATCHES, step, step % BATCHES) for step in range(STEPS)]
    if make_job.__module__.endswith("emloop"):  # its streams have no length, so each epoch ends with a try
        expected.insert(BATCHES, ("train", 0, BATCHES, BATCHES))
        expected.append(("train", 1, STEPS, BATCHES))
    assert asked == expected


def test_traces_hold_the_active_steps_and_the_host_does_what_it_would_without_us(make_job):
    alone, profiled = [], []
    reference = make_job(alone.append)
    reference.run()
    job = run(make_job(profiled.append), Profiler(cyclic_schedule(wait=1, warmup=1, active=2), folder="run"))

    assert profiled == alone
    torch.testing.assert_close(job.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0)
    assert traces.traced_steps("run") == [[2, 3], [8, 9]]
    assert [trace["partial"] for trace in load("run").to_dict()["traces"]] == [False, False]
    for path in traces.trace_paths("run"):
        family = [(span["name"], parents) for span, parents in traces.with_parents(path)]
        linears = [parents for name, parents in family if name == "aten::linear"]
        assert len(linears) == 2 * 2
        assert all("forward" in parents and parents[0].startswith("ProfilerStep#") for parents in linears)
        assert {"data", "backward", "optimizer"} <= {name for name, _ in family}
        assert not job.slow_callback or ".".join(job.slow_callback) in dict(family)


def test_an_exception_propagates_and_leaves_a_partial_trace(make_job):
    error, seen = ZeroDivisionError("planted"), Counter()

    def on(place):
        seen[place] += 1
        if place == "forward" and seen[place] == 4:
            raise error

    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError) as raised:
        run(make_job(on), Profiler(cyclic_schedule(warmup=1, active=4), folder="run"))

    assert raised.value is error
    ended = load("run").to_dict()["error"]
    assert (ended["type"], ended["stream"], ended["step"]) == ("ZeroDivisionError", "train", 3)
    assert ended["phase"] == "forward" and ended["where"]["function"].endswith("on")
    assert traces.traced_steps("run") == [[1, 2, 3]]
    assert [trace["partial"] for trace in load("run").to_dict()["traces"]] == [True]
    assert not torch.autograd._profiler_enabled()
    assert not [thread for thread in set(threading.enumerate()) - threads if "loopprof" in thread.name]


def is_ours(value):
    parts = [value, getattr(value, "__self__", None), *(value.values() if isinstance(value, dict) else ())]
    owners = [*parts, *(getattr(part, "__self__", None) for part in parts[2:])]
    return any(type(owner).__module__.startswith("composer_loopprof") for owner in owners)


def test_remove_leaves_nothing_behind(make_job, profiler):
    job = make_job(nothing)
    classes = [type(part) for part in job.touched()]
    handles = job.attach(profiler)
    is_patched = any(is_ours(value) for part in job.touched() for value in vars(part).values())
    assert is_patched == (job.host is not job.model), "nothing goes on a plain loop's model"
    job.run()
    for handle in handles * 2:
        handle.remove()

    assert [name for part in job.touched() for name, value in vars(part).items() if is_ours(value)] == []
    assert [type(part) for part in job.touched()] == classes


def test_nothing_is_recorded_after_remove(make_job, profiler):
    job = make_job(nothing)
    for handle in job.attach(profiler):
        handle.remove()
    job.run()
    assert streams(profiler) == {}


def test_the_model_pickles_and_copies_in_mid_run(make_job, profiler):
    saved = []

    def on(place):
        if place == "optimizer" and not saved:
            saved.extend([pickle.dumps(job.model), pickle.dumps(copy.deepcopy(job.model))])

    job = make_job(on)
    run(job, profiler)
    for content in [*saved, pickle.dumps(job.model)]:
        assert b"composer_loopprof" not in content
        assert pickle.loads(content).state_dict().keys() == job.model.state_dict().keys()


def test_a_broken_schedule_does_not_stop_training(make_job, warned):
    profiler = Profiler(lambda state: 1 / 0)
    run(make_job(nothing), profiler)
    assert steps(profiler)["train"] == STEPS
    assert len(warned) == 1 and "the schedule failed" in warned.pop()


def outcome(copier, host):
    try:
        return type(copier(host)).__name__
    except Exception as error:
        return repr(error)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda host: pickle.loads(pickle.dumps(host))])
def test_a_trainer_that_could_be_copied_still_can(make_job, profiler, copier):
    job = make_job(nothing)
    alone = outcome(copier, job.host)
    job.attach(profiler)
    assert outcome(copier, job.host) == alone
    job.run()
    assert steps(profiler)["train"] == STEPS
