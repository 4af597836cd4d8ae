import csv
import functools
import io

import numpy as np
import pytest
from ignite.engine import DeterministicEngine, Engine, EventEnum, Events
from ignite.handlers import Checkpoint

from composer_loopprof import Profiler, ProfilerAction

from .jobs.parts import Net, infer, loader
from .reading import callbacks, calls_and_seconds, markers, phases, steps, streams

DONE = "ITERATION_COMPLETED"


class Custom(EventEnum):
    HALFWAY = "halfway"


@pytest.fixture
def engine(profiler):
    engine = Engine(lambda engine, batch: None)
    profiler.attach(engine)
    return engine


def totals(profiler, stream="train"):
    return {key: calls_and_seconds(row) for key, row in callbacks(profiler, stream).items()}


def test_all_that_ignites_own_profilers_give(profiler, clock, plant):
    model = Net(plant(forward=600))
    engine, midway = Engine(lambda engine, batch: clock.advance(400) or model(batch[0])), []

    @engine.on(Events.ITERATION_COMPLETED)
    def uneven():
        clock.advance([200, 100, 600][engine.state.iteration - 1])

    engine.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: midway.append(totals(profiler)))
    profiler.attach(engine, model=model)
    engine.run(loader(3, plant(data=100)))

    row = callbacks(profiler)["uneven", DONE]
    figures = [row[key] for key in ("total_s", "min_s", "max_s", "mean_s", "std_s")]
    assert figures == pytest.approx([900, 100, 600, 300, 264.6], abs=10)
    assert (row["min_step"], row["max_step"]) == (1, 2)
    assert calls_and_seconds(markers(profiler)["process_function"]) == (3, 3000)
    assert phases(profiler) == {"data": 300, "forward": 1800, "other": 1200, "callbacks": 900}
    assert midway[0]["uneven", DONE] == (2, 300)
    table = csv.DictReader(io.StringIO(profiler.summary().to_csv()))
    assert {"uneven", "process_function", "data"} <= {line["name"] for line in table}


def test_each_kind_of_handler_has_a_row_of_its_own(profiler, engine, clock):
    class Logger:
        def write(self):
            clock.advance(400)

    def wait(seconds):
        clock.advance(seconds)

    engine.add_event_handler(Events.ITERATION_COMPLETED, wait, 100)
    engine.add_event_handler(Events.ITERATION_COMPLETED, functools.partial(wait, 200))
    engine.add_event_handler(Events.STARTED | Events.COMPLETED, Logger().write)
    engine.add_event_handler(Events.COMPLETED, anonymous := lambda: clock.advance(800))
    engine.run(range(2))
    assert totals(profiler) == {
        ("wait", DONE): (2, 200),
        ("wait#2", DONE): (2, 400),
        ("Logger.write", "STARTED"): (1, 400),
        ("Logger.write", "COMPLETED"): (1, 400),
        (f"<lambda> at test_ignite.py:{anonymous.__code__.co_firstlineno}", "COMPLETED"): (1, 800),
    }


def test_a_filtered_handler_counts_only_its_real_calls(profiler, engine):
    asked = []

    def instant():
        pass

    def never():
        pass

    def is_third(engine, number):
        asked.append(number)
        return number % 3 == 0

    engine.add_event_handler(Events.ITERATION_COMPLETED(event_filter=is_third), instant)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=100), never)
    engine.add_event_handler(Events.TERMINATE, never)
    engine.run(range(7))
    assert asked == [1, 2, 3, 4, 5, 6, 7]
    assert totals(profiler) == {
        ("instant", DONE): (2, 0),
        ("never", DONE): (0, 0),
        ("never", "TERMINATE"): (0, 0),
    }
    assert any("never" in line and "not triggered" in line for line in str(profiler.summary()).splitlines())


def test_events_fired_in_the_step_and_in_a_handler(profiler, clock):
    def step(engine, batch):
        engine.fire_event(Custom.HALFWAY)
        engine.fire_event(Events.EPOCH_COMPLETED)  # not the loop's, so the epoch goes on
        clock.advance(1000)

    def outer():
        engine.fire_event("by_name")
        clock.advance(100)

    def inner():
        clock.advance(200)

    engine = Engine(step)
    engine.register_events(*Custom, "by_name")
    engine.add_event_handler(Custom.HALFWAY, outer)
    engine.add_event_handler("by_name", inner)
    profiler.attach(engine)
    engine.run(range(2))
    assert totals(profiler) == {("outer", "HALFWAY"): (2, 200), ("inner", "by_name"): (2, 400)}
    assert (steps(profiler), phases(profiler)) == ({"train": 2}, {"callbacks": 600, "other": 2000})


def test_handlers_come_and_go_as_without_us(profiler):
    def calls_of_a_run(attach):
        engine, calls = Engine(lambda engine, batch: None), []

        def late():
            calls.append(("late", engine.state.iteration))

        def changes():
            calls.append(("changes", engine.state.iteration, engine.has_event_handler(late)))
            if engine.state.iteration == 2:
                engine.add_event_handler(Events.ITERATION_COMPLETED, late)
            if engine.state.iteration == 4:
                engine.remove_event_handler(late, Events.ITERATION_COMPLETED)
                handle.remove()

        engine.add_event_handler(Events.ITERATION_COMPLETED, changes)
        handle = engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), calls.append, "even")
        attach(engine)
        engine.run(range(6))
        return calls, {event: len(entries) for event, entries in engine._event_handlers.items()}

    assert calls_of_a_run(profiler.attach) == calls_of_a_run(lambda engine: None)
    assert callbacks(profiler)["late", DONE]["count"] == 3


def test_a_handler_keeps_its_row_when_its_namesake_is_removed(profiler, engine):
    class Hook:
        def __call__(self):
            pass

    first = engine.add_event_handler(Events.ITERATION_COMPLETED, Hook())
    engine.add_event_handler(Events.ITERATION_COMPLETED, Hook())
    engine.add_event_handler(Events.ITERATION_STARTED(once=2), first.remove)
    engine.run(range(4))
    assert [totals(profiler)[name, DONE][0] for name in ("Hook", "Hook#2")] == [1, 4]


def test_a_second_run_adds_to_the_first(profiler, engine):
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: None)
    engine.run(range(3))
    engine.run(range(3))
    assert steps(profiler) == {"train": 6}
    assert [count for count, _ in totals(profiler).values()] == [6]


@pytest.mark.parametrize("kind", [Engine, DeterministicEngine])
@pytest.mark.parametrize("sized", [True, False])
def test_all_of_the_loaders_time_is_data_wait(profiler, clock, kind, sized):
    class Loader:
        def __iter__(self):
            clock.advance(1000)
            return (clock.advance(100) for _ in range(3))

    if sized:
        Loader.__len__ = lambda self: 3
    profiler.attach(engine := kind(lambda engine, batch: None))
    engine.run(Loader(), max_epochs=2)
    assert (steps(profiler), phases(profiler)) == ({"train": 6}, {"data": 2600})


def test_a_run_without_data(profiler, engine):
    engine.run(epoch_length=3, max_epochs=2)
    assert steps(profiler) == {"train": 6}


@pytest.mark.parametrize("event", ["GET_BATCH_COMPLETED", "ITERATION_STARTED", DONE, "EPOCH_STARTED"])
def test_an_interrupted_run_goes_on_with_the_same_numbers(event):
    numbers, has_stopped = set(), []

    def schedule(state):
        numbers.add((state.timestamp.epoch, state.timestamp.batch, state.timestamp.batch_in_epoch))
        return ProfilerAction.SKIP

    engine, profiler = Engine(lambda engine, batch: None), Profiler(schedule)

    @engine.on(Events[event])
    def interrupt_once():
        if engine.state.iteration >= 2 and not has_stopped:
            has_stopped.append(engine.interrupt())

    profiler.attach(engine)
    engine.run(range(3), max_epochs=2)
    engine.run(range(3), max_epochs=2)
    assert steps(profiler) == {"train": 6}
    assert numbers == {(step // 3, step, step % 3) for step in range(6)}


@pytest.mark.parametrize(("stop", "expected"), [("terminate", 2), ("terminate_epoch", 7)])
def test_stopping_early(profiler, engine, stop, expected):
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), getattr(engine, stop))
    engine.run(range(5), max_epochs=2)
    assert steps(profiler) == {"train": expected}


def test_a_handler_of_exceptions_still_swallows_them(profiler):
    engine, caught = Engine(lambda engine, batch: 1 / batch), []
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: caught.append(error))
    profiler.attach(engine)
    engine.run([2, 1, 0])
    assert (len(caught), steps(profiler)) == (1, {"train": 2})


def test_engines_with_no_stream_are_told_apart(profiler, engine, clock):
    evaluators = [Engine(lambda engine, batch: None) for _ in range(2)]
    for evaluator in evaluators:
        profiler.attach(evaluator)
        evaluator.add_event_handler(Events.COMPLETED, clock.advance, 100)
        engine.add_event_handler(
            Events.ITERATION_COMPLETED(every=2), lambda _, other: other.run(range(3)), evaluator
        )
    with profiler:
        engine.run(range(4))
    assert steps(profiler) == {"train": 4, "eval": 6, "eval#2": 6}
    assert (phases(profiler), phases(profiler, "eval#2")) == ({}, {"callbacks": 200})


def test_a_handlers_use_of_the_model_and_its_checkpoints(profiler, plant, clock):
    model, engine = Net(plant(eval_forward=100)), Engine(lambda engine, batch: None)
    engine.add_event_handler(Events.COMPLETED, lambda: infer(model, next(iter(loader()))))
    engine.add_event_handler(Events.COMPLETED, Checkpoint({"model": model}, lambda *_: clock.advance(200)))
    profiler.attach(engine, model=model)
    engine.run(range(1))
    assert phases(profiler) == {"callbacks": 100, "checkpoint": 200}


def test_a_later_attach_replaces_the_earlier(profiler, engine):
    later = Profiler(folder="later", trace_streams=[])
    with later.attach(engine):
        engine.run(range(2))
    assert (streams(profiler), steps(later), "run" in vars(engine)) == ({}, {"train": 2}, False)


def test_a_restored_state_may_hold_numpys_numbers(profiler, engine, warned):
    engine.load_state_dict({"iteration": np.int64(6), "max_epochs": 2, "epoch_length": 6})
    engine.run(range(6))

    assert not warned
    slowest = streams(profiler)["train"]["slowest_steps"]
    assert slowest and {step["step"] for step in slowest} <= set(range(6, 12))
