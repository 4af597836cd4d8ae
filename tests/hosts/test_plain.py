import copy
import gc
import io
import threading
import weakref
from itertools import islice, zip_longest

import pytest
import torch
from tqdm import tqdm

from composer_loopprof import Profiler, cyclic_schedule, load

from ..support import processes, traces
from .jobs.parts import Descent, Net, infer, loader, update
from .reading import calls_and_seconds, markers, phases, steps, streams

INPUTS = torch.ones(1, 4)


def attached(profiler, on=lambda place: None):
    model = Net(on)
    optimizer = Descent(model.parameters(), on)
    profiler.attach(model, optimizer=optimizer)
    return model, optimizer


@pytest.mark.parametrize("sized", [True, False])
def test_data_wait_and_markers_need_no_attach(profiler, plant, clock, sized):
    with profiler:
        for _ in profiler.iterate(loader(3, plant(data=100), sized=sized)):
            with profiler.marker("forward"), profiler.marker("decode"):
                clock.advance(200)
            clock.advance(400)
    assert steps(profiler) == {"train": 3}
    assert phases(profiler) == {"data": 300, "forward": 600, "other": 1200}
    assert calls_and_seconds(markers(profiler)["decode"]) == (3, 600)


def test_starting_the_loader_is_data_wait(profiler, clock):
    class SlowToStart:
        def __iter__(self):
            clock.advance(100)
            return iter("ab")

    with profiler:
        assert list(profiler.iterate(SlowToStart())) == ["a", "b"]
    assert phases(profiler) == {"data": 100}


def test_markers_count_in_a_block_with_no_loop(profiler, clock):
    with profiler, profiler.marker("load"):
        clock.advance(100)
    assert calls_and_seconds(markers(profiler)["load"]) == (1, 100)


@pytest.mark.parametrize("attaches_inside", [False, True])
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["model"], {"forward": 200, "backward": 400, "other": 800}),
        (["optimizer"], {"optimizer": 800, "other": 600}),
        (["optimizer", "model"], {"forward": 200, "backward": 400, "optimizer": 800}),
        (["model", "optimizer"] * 2, {"forward": 200, "backward": 400, "optimizer": 800}),
    ],
)
def test_each_attached_part_gives_its_phases(profiler, plant, parts, expected, attaches_inside):
    on = plant(forward=100, backward=200, optimizer=400)
    objects = {"model": (model := Net(on)), "optimizer": Descent(model.parameters(), on)}
    for part in () if attaches_inside else parts:
        profiler.attach(objects[part])
    with profiler:
        for part in parts if attaches_inside else ():
            profiler.attach(objects[part])
        for batch in profiler.iterate(loader(2)):
            update(*objects.values(), batch)
    assert (steps(profiler), phases(profiler)) == ({"train": 2}, expected)


def test_break_ends_the_epoch_even_if_a_progress_bar_holds_the_iterator(clock):
    profiler = Profiler(cyclic_schedule(warmup=0, active=3), folder="run", torch_prof=False)
    with profiler:
        for last in (2, 1):
            bar = tqdm(profiler.iterate(range(10)), file=io.StringIO())
            for number in bar:
                if number == last:
                    break
            clock.advance(100)
    assert bar.total == 10
    saved = [(trace["steps"], trace["partial"]) for trace in load("run").to_dict()["traces"]]
    assert saved == [([0, 1, 2], False), ([3, 4], True)]
    assert streams(profiler)["train"]["step"]["max_s"] < 50


def test_an_evaluation_inside_a_step_counts_for_its_own_stream(profiler, plant):
    model, optimizer = attached(profiler, on := plant(forward=100, eval_forward=200, eval_data=400))
    with profiler:
        for number, batch in enumerate(profiler.iterate(loader(4))):
            update(model, optimizer, batch)
            for held_out in profiler.iterate(loader(3, on, "eval data"), stream="val") if number % 2 else ():
                infer(model, held_out)
    assert steps(profiler) == {"train": 4, "val": 6}
    assert phases(profiler) == {"forward": 400}
    assert phases(profiler, "val") == {"forward": 1200, "data": 2400}


def test_training_is_traced_even_if_an_evaluation_comes_first():
    profiler = Profiler(cyclic_schedule(warmup=0, active=1), folder="run", torch_prof=False)
    with profiler:
        for stream in ("val", "train", "val", "train"):
            list(profiler.iterate(range(2), stream))
    saved = [(trace["stream"], trace["steps"]) for trace in load("run").to_dict()["traces"]]
    assert sorted(saved) == [("train", [0]), ("train", [2]), ("val", [0])]


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("knows_the_model", [True, False])
def test_accumulated_batches_make_one_step(profiler, plant, sized, knows_the_model):
    model = Net()
    optimizer = Descent(model.parameters())
    profiler.attach(optimizer, model=model if knows_the_model else None)
    with profiler:
        for number, (inputs, _) in enumerate(profiler.iterate(loader(7, plant(data=100), sized=sized))):
            model(inputs).sum().backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    data = streams(profiler)["train"]["phases"]["data"]
    assert [data["count"], round(data["max_s"], -2), round(data["min_s"], -2)] == [3, 300, 100]


def test_an_optimizer_that_never_steps_is_pointed_out(profiler, warned):
    model, optimizer = attached(profiler)
    with profiler:
        for inputs, _ in profiler.iterate(loader(3)):
            optimizer.zero_grad()
            model(inputs).sum().backward()
    assert len(warned) == 1 and "optimizer never stepped" in warned[0]


def test_another_optimizers_update_ends_a_step_too(profiler):
    model, _ = attached(profiler)
    in_use = Descent(model.parameters())
    with profiler:
        for batch in profiler.iterate(loader(3)):
            update(model, in_use, batch)
    assert steps(profiler) == {"train": 3}


def test_a_step_cannot_grow_without_bound(profiler):
    optimizer = Descent(Net().parameters())
    profiler.attach(optimizer)
    with profiler:
        list(profiler.iterate(range(1030)))
    assert steps(profiler) == {"train": 7}


def test_an_optimizer_that_accelerate_has_wrapped(profiler, plant):
    from accelerate import Accelerator

    model = Net(on := plant(optimizer=100))
    model, optimizer = Accelerator(cpu=True).prepare(model, Descent(model.parameters(), on))
    profiler.attach(model, optimizer=optimizer)
    with profiler:
        for batch in profiler.iterate(loader(2)):
            update(model, optimizer, batch)
    assert (steps(profiler), phases(profiler)) == ({"train": 2}, {"optimizer": 200})


def test_a_closure_is_not_the_optimizers_time(profiler, plant):
    model, optimizer = attached(profiler, plant(forward=100, backward=200, optimizer=400))
    with profiler:
        for inputs, _ in profiler.iterate(loader(1)):
            optimizer.step(lambda inputs=inputs: model(inputs).sum().backward())
    assert phases(profiler) == {"forward": 100, "backward": 200, "optimizer": 400}


def test_what_waits_at_the_end_of_backward_is_backward(profiler, clock):
    """As DDP does for its all-reduce."""
    model, _ = attached(profiler)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    model.first.bias.register_hook(lambda _: queue(lambda: clock.advance(100)))
    with profiler:
        for _ in profiler.iterate(range(1)):
            model(INPUTS).sum().backward()
    assert phases(profiler) == {"backward": 100}


def test_a_caught_error_in_the_model_leaves_no_phase_open(profiler, clock):
    model, _ = attached(profiler)
    with profiler:
        for _ in profiler.iterate(range(1)):
            with pytest.raises(RuntimeError):
                model(torch.ones(5))
            clock.advance(100)
    assert phases(profiler) == {"other": 100}


def test_an_error_of_the_loader_propagates_and_is_no_step(profiler):
    with pytest.raises(ZeroDivisionError), profiler:
        list(profiler.iterate(1 / number for number in (2, 1, 0)))
    assert steps(profiler) == {"train": 2}


def test_iterate_works_outside_a_with_block(profiler):
    for _ in profiler.iterate(range(3)):
        list(profiler.iterate(range(2), "val"))
    assert list(islice(profiler.iterate(range(9)), 2)) == [0, 1]
    pairs = zip_longest(profiler.iterate("a", "short"), profiler.iterate("xyz", "long"))
    assert list(pairs) == [("a", "x"), (None, "y"), (None, "z")]
    assert {name: stream["steps"] for name, stream in load("run").to_dict()["streams"].items()} == {
        "train": 5,
        "val": 6,
        "short": 1,
        "long": 3,
    }


def test_each_loop_over_one_iterate_is_a_whole_epoch(profiler):
    batches = profiler.iterate(range(3))
    with profiler:
        assert next(iter(batches)) == 0
        assert [list(batches) for _ in range(2)] == [[0, 1, 2]] * 2
    assert steps(profiler) == {"train": 7}


@pytest.mark.parametrize("second", ["train", "labels"])
def test_a_zipped_loader_is_data_of_the_first(profiler, plant, warned, second):
    with profiler:
        pairs = zip(
            profiler.iterate(range(5)), profiler.iterate(loader(5, plant(data=100)), second), strict=True
        )
        assert len(list(pairs)) == 5
    assert steps(profiler)["train"] == 5
    assert phases(profiler) == {"data": 500 if second == "train" else 400}
    assert any("zip(a, b)" in warning for warning in warned) == (second != "train")


def test_a_block_without_iterate_says_so(profiler, warned):
    with profiler:
        pass
    assert len(warned) == 1 and "profiler.iterate" in warned[0]


def test_an_iterator_outlives_its_block_and_is_taken_up_again(profiler):
    with profiler:
        batches = profiler.iterate(range(6))
        taken = [next(batches), next(batches)]
    with profiler:
        taken += batches
    assert (taken, steps(profiler)) == (list(range(6)), {"train": 6})


def test_an_iterator_that_is_open_at_exit_is_saved():
    script = """if True:
        from composer_loopprof import Profiler, cyclic_schedule
        batches = Profiler(cyclic_schedule(), folder="run", torch_prof=False).iterate(range(9))
        next(batches), next(batches), next(batches)
    """
    with processes.python("-c", script) as process:
        assert process.wait() == 0
    assert traces.traced_steps("run") == [[1, 2]]


def test_another_threads_loop_runs_untimed(profiler):
    model, optimizer = attached(profiler)
    seen = []

    def train():
        seen.extend(update(model, optimizer, batch) for batch in profiler.iterate(loader(3), "aside"))

    with profiler:
        for _ in profiler.iterate(range(1)):
            thread = threading.Thread(target=train)
            thread.start()
            thread.join()
    assert (len(seen), steps(profiler)) == (3, {"train": 1})
    assert "forward" not in streams(profiler)["train"]["phases"]


def test_no_batch_and_no_model_is_kept_alive(profiler):
    model = weakref.ref(attached(profiler)[0])
    with profiler:
        for batch in profiler.iterate(map(torch.ones, (1, 2))):
            held = weakref.ref(batch)
            del batch
            assert held() is None
    gc.collect()
    assert model() is None


def test_a_scheduler_made_after_attach_and_a_models_own_deepcopy_work(profiler):
    class Copying(Net):
        def __deepcopy__(self, memo):
            other = memo[id(self)] = object.__new__(type(self))
            vars(other).update(copy.deepcopy(vars(self), memo))
            return other

    optimizer = Descent((model := Copying()).parameters())
    profiler.attach(model, optimizer=optimizer)
    scheduler, twin = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), copy.deepcopy(model)
    with profiler:
        for batch in profiler.iterate(loader(1)):
            update(model, optimizer, batch)
            scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.025
    assert twin.__getstate__()["_modules"]["last"] is twin.last is not model.last


@pytest.mark.parametrize("attaches_to_the_compiled", [True, False])
def test_compiled_models_have_no_graph_break(profiler, attaches_to_the_compiled):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(4, 1))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    optimizer = Descent(model.parameters())
    profiler.attach(compiled if attaches_to_the_compiled else model, optimizer=optimizer)
    with profiler:
        for batch in profiler.iterate(loader(3)):
            update(compiled, optimizer, batch)
    assert (len(graphs), steps(profiler)) == (1, {"train": 3})
    assert {"forward", "backward"} <= set(streams(profiler)["train"]["phases"])


def test_backwards_operators_lie_inside_it_in_the_trace():
    profiler = Profiler(cyclic_schedule(warmup=0, active=1), folder="run")
    model, optimizer = attached(profiler)
    with profiler:
        for batch in profiler.iterate(loader(1)):
            update(model, optimizer, batch)
    (path,) = traces.trace_paths("run")
    parents = {span["name"]: parents for span, parents in traces.with_parents(path)}
    assert parents["_InBackwardBackward"][:2] == ["ProfilerStep#0", "backward"]
    assert parents["AddmmBackward0"][:2] == ["ProfilerStep#0", "backward"]
