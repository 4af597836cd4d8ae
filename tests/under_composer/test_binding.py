"""How a Profiler joins Composer's Trainer."""

import copy
import functools
import hashlib
import inspect
import pickle

import pytest
from composer import Algorithm, Event, Trainer
from composer.core import Engine

from composer_loopprof import Profiler, load
from tests.support.composer_job import Model, loader, trainer


@pytest.mark.parametrize(
    ("method", "digest"),
    [(Engine._run_callbacks, "041f89c2886d307e"), (Engine.run_event, "7a6db86fd36677a9")],
)
def test_the_dispatchers_that_we_replace_are_the_ones_that_we_know(method, digest):
    """If this fails, bring EngineMarkers in line with Composer's new code."""
    assert hashlib.sha256(inspect.getsource(method).encode()).hexdigest()[:16] == digest


def test_a_wrapper_around_the_engines_run_event_sees_every_event(monkeypatch):
    seen, run_event = [], Engine.run_event

    @functools.wraps(run_event)
    def wrapper(engine, event):
        seen.append(Event(event))
        return run_event(engine, event)

    monkeypatch.setattr(Engine, "run_event", wrapper)
    trainer(None).fit()
    unprofiled, seen[:] = seen[:], []
    trainer(Profiler(trace_streams=[])).fit()
    assert seen == unprofiled
    assert Event.BATCH_END in seen


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda job: pickle.loads(pickle.dumps(job))])
def test_a_copy_of_a_profiled_trainer_trains(copier):
    twin = copier(Trainer(model=Model(), profiler=Profiler(), progress_bar=False, device="cpu"))
    assert type(twin) is Trainer
    twin.fit(train_dataloader=loader(2), duration="2ba")
    assert twin.state.timestamp.batch == 2


class Idle(Algorithm):
    def match(self, event, state):
        return event is Event.AFTER_LOSS

    def apply(self, event, state, logger):
        pass


def test_one_profiler_on_two_trainers_times_the_first_ones_algorithms():
    profiler = Profiler(trace_streams=[])
    first = trainer(profiler, algorithms=[Idle()])
    trainer(profiler, run_name="second")
    first.fit()
    rows = load("run").to_dict()["streams"]["train"]["callbacks"]
    assert [row["count"] for row in rows if row["name"] == "Idle"] == [6]
