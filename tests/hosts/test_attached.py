"""What `attach` does to a plain loop's model, and what it leaves alone."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from torch.nn.modules.module import _global_forward_pre_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks

from .jobs import HAS_TORCHSCRIPT
from .jobs.parts import Descent, Net
from .reading import phases, steps, streams

INPUTS = torch.ones(1, 4)


class OwnCall(torch.nn.Linear):
    """Compiled code checks more of such a module, and Transformers' layers are of this kind."""

    def __call__(self, inputs):
        return super().__call__(inputs)


@pytest.mark.parametrize("first", ["bare", "attached"])
@pytest.mark.parametrize("compiled", ["wrapper", "in place", "function", "optimizer", "whole step"])
def test_the_compiler_sees_nothing_of_it(profiler, compiled, first):
    def graphs_of(*turns):
        graphs = []
        options = {"backend": lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph.forward}
        torch.compiler.reset()
        model = call = torch.nn.Sequential(OwnCall(4, 4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        update = optimizer.step

        def train():
            optimizer.zero_grad()
            call(INPUTS).sum().backward()
            update()

        if compiled == "wrapper":
            call = torch.compile(model, **options)
        elif compiled == "in place":
            model.compile(**options)
        elif compiled == "function":
            call = torch.compile(lambda inputs: model(inputs), **options)
        elif compiled == "optimizer":
            update = torch.compile(update, **options)
        else:
            train = torch.compile(train, **options)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for turn in turns:
                if turn == "bare":
                    train()
                    continue
                with profiler, profiler.attach(model, optimizer=optimizer):
                    for _ in profiler.iterate(range(3)):
                        train()
        return graphs

    assert graphs_of(first, "attached", "bare") == graphs_of("bare", "bare")
    assert steps(profiler) == {"train": 6 if first == "attached" else 3}
    assert {"forward", "backward"} <= set(streams(profiler)["train"]["phases"])


def test_another_thread_compiles_while_the_loop_calls_its_model(profiler, plant, warned):
    is_compiling, is_in_model, graphs, calls = Event(), Event(), [], []

    def backend(graph, inputs):
        graphs.append(graph)
        is_compiling.set()
        assert is_in_model.wait(60)
        return graph.forward

    class Waiting(Net):
        def forward(self, inputs):
            is_in_model.set()
            calls[-1].result(60)
            return super().forward(inputs)

    torch.compiler.reset()
    teacher = torch.nn.Sequential(OwnCall(4, 4))
    label = torch.compile(lambda inputs: teacher(inputs), backend=backend, fullgraph=True)
    profiler.attach(model := Waiting(plant(forward=100)))
    with ThreadPoolExecutor(1) as pool:
        for _ in profiler.iterate(range(3)):
            calls.append(pool.submit(label, INPUTS))
            assert is_compiling.wait(60)
            model(INPUTS)
    assert all(torch.equal(call.result(), teacher(INPUTS)) for call in calls)
    assert len(graphs) == 1 and phases(profiler) == {"forward": 300}
    assert not warned and not _global_forward_pre_hooks


def test_a_compiler_that_cannot_be_watched_costs_a_warning_and_no_step(profiler, monkeypatch, warned):
    model = Net()
    profiler.attach(model, optimizer=(optimizer := Descent(model.parameters())))
    changed = SimpleNamespace(**vars(torch._dynamo.eval_frame))
    del changed._callback_from_stance
    monkeypatch.setitem(sys.modules, "torch._dynamo.eval_frame", changed)
    for _ in profiler.iterate(range(3)):
        model(INPUTS).sum().backward()
        optimizer.step()
    assert steps(profiler) == {"train": 3}
    assert "timing the model and the optimizer failed" in warned.pop()


def test_the_model_and_the_optimizer_are_untouched_and_torch_is_put_back(profiler):
    def torchs():
        tables = dict(_global_forward_pre_hooks), dict(_global_optimizer_pre_hooks), list(sys.meta_path)
        return tables, torch.autograd._engine_run_backward, dict(vars(torch.optim.Optimizer))

    model = torch.nn.Sequential(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    before, attributes = torchs(), repr((vars(model), vars(optimizer)))
    profiler.attach(model, optimizer=optimizer)
    assert torchs() == before
    with profiler:
        for _ in profiler.iterate(range(2)):
            expected = model(INPUTS)
            assert repr((vars(model), vars(optimizer))) == attributes
        assert not HAS_TORCHSCRIPT or torch.jit.script(model)(INPUTS) == expected
    assert torchs() == before


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_a_torchscript_model(profiler):
    profiler.attach(model := torch.jit.trace(torch.nn.Linear(4, 1), INPUTS))
    for _ in profiler.iterate(range(2)):
        model(INPUTS).backward()
    assert {"forward", "backward"} <= set(streams(profiler)["train"]["phases"])


def test_a_phase_marker_keeps_the_time_of_modules_that_are_not_attached(profiler, plant):
    profiler.attach(model := Net(plant(forward=100)))
    critic = Net(plant(forward=200))
    for _ in profiler.iterate(range(1)):
        with profiler.marker("loss"):
            critic(model(INPUTS) * INPUTS)
    assert phases(profiler) == {"forward": 100, "loss": 200}


def test_an_update_that_a_scaler_skips_ends_a_step(profiler):
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    profiler.attach(model, optimizer=(optimizer := Descent(model.parameters())))
    for factor in profiler.iterate([1, float("inf"), 1]):
        optimizer.zero_grad()
        scaler.scale(factor * model(INPUTS).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert steps(profiler) == {"train": 3}


def test_an_error_that_is_kept_does_not_hide_later_calls(profiler, plant):
    profiler.attach(model := Net(plant(forward=100)))
    errors = []
    for inputs in profiler.iterate([torch.ones(5), INPUTS, INPUTS]):
        try:
            model(inputs)
        except RuntimeError as error:
            errors.append(error)
    assert len(errors) == 1 and phases(profiler) == {"forward": 300}
