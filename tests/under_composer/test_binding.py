"""How a Profiler joins Composer's Trainer."""

import copy
import hashlib
import inspect
import pickle

import pytest
from composer import Algorithm, Event, Trainer
from composer.core import Engine

from composer_loopprof import Profiler, load
from tests.support.composer_job import Model, loader, trainer


def test_the_dispatcher_that_we_replace_is_the_one_that_we_know():
    """If this fails, bring EngineMarkers.run_callbacks in line with Composer's new code."""
    source = inspect.getsource(Engine._run_callbacks)
    assert hashlib.sha256(source.encode()).hexdigest()[:16] == "041f89c2886d307e"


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
