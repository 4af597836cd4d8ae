"""Plain loops whose steps are hard to see: no loader, a wrapped one, or a compiled optimizer."""

import pickle
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from composer_loopprof import Profiler, TraceHandler, cyclic_schedule, load

from ..support import forked, traces
from ..support.loop import fit
from .jobs.parts import Descent, Net, Pairs, update
from .reading import phases, steps, streams

BATCH = torch.ones(1, 4), torch.ones(1, 1)


def test_a_step_block_is_a_step_with_its_phases_and_its_stream(plant, clock):
    profiler = Profiler(cyclic_schedule(wait=1, warmup=1, active=2), folder="run")
    model = Net(on := plant(forward=200, backward=300, optimizer=400))
    profiler.attach(model, optimizer=(optimizer := Descent(model.parameters(), on)))
    with profiler:
        for number in range(6):
            with profiler.step():
                with profiler.marker("data"):
                    clock.advance(100)
                update(model, optimizer, BATCH)
            for _ in range(2 * (number == 4)):
                with profiler.step("eval"):
                    clock.advance(1000)
    assert steps(profiler) == {"train": 6, "eval": 2}
    assert phases(profiler) == {"data": 600, "forward": 1200, "backward": 1800, "optimizer": 2400}
    assert phases(profiler, "eval") == {"other": 2000}
    assert traces.traced_steps("run") == [[2, 3]]


def test_a_step_that_raises_is_no_step(profiler):
    with pytest.raises(ZeroDivisionError), profiler:
        for number in (2, 1, 0):
            with profiler.step():
                assert 1 / number
    assert steps(profiler) == {"train": 2}


@pytest.mark.parametrize("compiled", ["optimizer", "fused optimizer", "whole step"])
def test_a_compiled_optimizer_still_ends_each_step(compiled):
    profiler, model = Profiler(cyclic_schedule(), folder="run"), torch.nn.Linear(4, 1)
    kind = partial(torch.optim.AdamW, fused=True) if "fused" in compiled else torch.optim.SGD
    optimizer = kind(model.parameters(), lr=0.01)
    step = torch.compile(lambda: optimizer.step(), backend="eager")

    def train(inputs, step):
        model(inputs).sum().backward()
        step()
        optimizer.zero_grad()

    whole = torch.compile(lambda inputs: train(inputs, optimizer.step), backend="eager")
    with profiler, profiler.attach(model, optimizer=optimizer):
        for inputs in profiler.iterate([BATCH[0]] * 30):
            whole(inputs) if compiled == "whole step" else train(inputs, step)
    assert steps(profiler) == {"train": 30} and traces.traced_steps("run") == [[1, 2, 3, 4]]


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("wrap", [Prefetcher, lambda loader: tqdm(Prefetcher(loader), disable=True)])
def test_the_settings_of_a_wrapped_loader_are_found(profiler, wrap):
    list(profiler.iterate(wrap(DataLoader(Pairs(), batch_size=2, num_workers=1))))
    loader = streams(profiler)["train"]["loader"]
    assert (loader["batch_size"], loader["num_workers"]) == (2, 1)


def test_what_iterate_returns_has_the_loaders_length_and_attributes(profiler):
    timed = profiler.iterate(loader := DataLoader(Pairs(), batch_size=2))
    assert len(timed) == 3 and timed.dataset is loader.dataset
    assert len(list(timed)) == len(list(timed)) == 3 and steps(profiler) == {"train": 6}


def test_a_profiler_sent_to_another_process_keeps_its_settings():
    forked.run(fit, Profiler(cyclic_schedule(wait=3, warmup=1, active=2), folder="runs/mine"))
    assert traces.traced_steps("runs/mine") == [[4, 5]]


def test_a_copy_says_what_could_not_be_pickled(warned):
    handler = type("Local", (TraceHandler,), {})()
    fit(pickle.loads(pickle.dumps(Profiler(lambda state: None, handler, folder="run", trace_streams=[]))))
    assert len(warned) == 1 and warned[0].endswith("could not be pickled: schedule, trace_handlers.")
    assert load("run").to_dict()["streams"]["train"]["steps"] == 9


class ByGroups:
    """Like DeepSpeed's ZeRO, it is no Optimizer, and steps the real one for each parameter group."""

    def __init__(self, optimizer):
        self.optimizer, self.zero_grad = optimizer, optimizer.zero_grad

    def step(self):
        groups = self.optimizer.param_groups
        for group in groups:
            self.optimizer.param_groups = [group]
            self.optimizer.step()
        self.optimizer.param_groups = groups


def test_a_wrapper_that_is_no_optimizer_can_be_attached(profiler):
    model = torch.nn.Linear(4, 1)
    optimizer = ByGroups(torch.optim.SGD([{"params": [weights]} for weights in model.parameters()]))
    with profiler, profiler.attach(model, optimizer=optimizer):
        for index, inputs in enumerate(profiler.iterate([BATCH[0]] * 12)):
            model(inputs).sum().backward()
            if index % 2:
                optimizer.step()
    assert steps(profiler) == {"train": 6} and "optimizer" in streams(profiler)["train"]["phases"]
