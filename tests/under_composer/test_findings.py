"""Real Composer runs. Delays are planted on the clock, in whole seconds, so the machine's load is nothing."""

import gc

import pytest

from benchmarks import findings as causes
from composer_loopprof import Profiler, cyclic_schedule, load
from tests.support.composer_job import At, loader, trainer

pytestmark = pytest.mark.usefixtures("on_a_free_machine")


@pytest.fixture
def delay(clock):
    return causes.Delays(clock.advance, lambda: clock() / 1e9)


def untraced(**arguments):
    job = trainer(Profiler(cyclic_schedule(), torch_prof=False), **{"batches": 40, **arguments})
    job.fit()
    return job


def report():
    return load("run").to_dict()


@pytest.mark.parametrize(
    "cause", [c for c in causes.CAUSES if c not in (causes.gc_pauses, causes.memory_growth)]
)
def test_a_planted_cause_is_the_only_finding(delay, cause, capsys):
    subject, arguments = cause(delay, 10)
    untraced(**arguments)
    (finding,) = report()["findings"]
    assert (finding["kind"], finding["subject"]) == (cause.__name__, subject)
    assert finding["seconds"] == pytest.approx(delay.total_s, rel=0.1)
    assert f"1. {cause.__name__}" in capsys.readouterr().err


def test_collections_are_not_blamed_on_the_callback_they_interrupt(delay):
    class Garbage:
        def __del__(self):
            delay(10)

    def collect(state):
        if int(state.timestamp.batch) % 10 == 0:
            garbage = Garbage()
            garbage.cycle = garbage
            del garbage
            gc.collect(1)

    untraced(callbacks=[At("batch_end", collect)])
    (finding,) = report()["findings"]
    assert (finding["kind"], finding["seconds"]) == ("gc_pauses", pytest.approx(40, rel=0.1))
    assert report()["streams"]["train"]["slowest_steps"][0]["cause"] == "garbage collection"


def test_a_callback_at_the_end_of_each_epoch_is_slow(delay):
    untraced(batches=5, max_duration="3ep", callbacks=[causes.Upload("epoch_end", lambda state: delay(20))])
    (finding,) = report()["findings"]
    assert (finding["subject"], finding["seconds"]) == ("Upload", pytest.approx(60, rel=0.1))
    assert "Upload at epoch_end" in finding["evidence"]


def test_a_slow_loader_is_more_specific_than_a_slow_evaluation(delay):
    untraced(eval_dataloader=loader(10, delay.at("data", 10)))
    assert [(f["kind"], f["stream"]) for f in report()["findings"]] == [("input_bound", "eval")]


def test_start_up_traced_steps_and_a_later_evaluation_raise_no_alarm(delay):
    traced = At("batch_end", lambda state: int(state.timestamp.batch_in_epoch) <= 5 and delay(10))
    job = untraced(
        on=delay.at("forward", 10),
        max_duration="2ep",
        callbacks=[At("fit_start", lambda state: delay(500)), traced],
    )
    job.eval(loader(100))
    assert report()["findings"] == []


def test_one_stall_among_hundreds_of_untraced_steps_is_listed(delay):
    # Planted on the clock too, but a machine that stalls for as long may come first.
    untraced(
        batches=300, callbacks=[causes.Upload("batch_end", lambda s: s.timestamp.batch == 218 and delay(0.4))]
    )
    (listed,) = [step for step in report()["streams"]["train"]["slowest_steps"] if step["step"] == 217]
    assert listed["cause"] == "Upload at batch_end" and listed["seconds"] > 0.4 and not listed["traced"]
    assert any(line.split()[:1] == ["217"] and "Upload" in line for line in str(load("run")).splitlines())


def test_a_marker_that_holds_the_stall_is_named(delay):
    profiler, fetches = Profiler(torch_prof=False), iter(range(1000))

    def decode(place):
        if place == "data":
            with profiler.marker("decode"):
                delay(30 * (next(fetches) == 17))

    trainer(profiler, 30, decode).fit()
    assert report()["streams"]["train"]["slowest_steps"][0]["cause"] == "data (marker decode)"
