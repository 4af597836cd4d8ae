"""Faults that only Composer's loop can meet."""

import pytest
from composer.loggers import LoggerDestination

from composer_loopprof import Profiler, TraceHandler, cyclic_schedule, load
from tests.support.composer_job import At, trainer
from tests.support.traces import trace_paths

EVERY_THIRD = cyclic_schedule(warmup=1, active=2, repeat=0)


@pytest.mark.parametrize("error", [RuntimeError("mine"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_a_step_that_an_exception_cuts_short_is_traced_and_not_counted(error, warned):
    def fail(state):
        if state.timestamp.batch == 3:
            raise error

    with pytest.raises(type(error)) as raised:
        trainer(Profiler(cyclic_schedule()), callbacks=[At("after_forward", fail)]).fit()
    assert raised.value is error and error.__context__ is None and not warned
    report = load("run").to_dict()
    assert [(trace["steps"], trace["partial"]) for trace in report["traces"]] == [([1, 2, 3], True)]
    assert report["streams"]["train"]["steps"] == 3


def test_an_upload_that_fails(warned):
    class Broken(LoggerDestination):
        def upload_file(self, *args, **kwargs):
            raise ConnectionError("no route")

    trainer(Profiler(EVERY_THIRD), 9, loggers=[Broken()]).fit()
    assert len(warned) == 1 and "no route" in warned.pop()
    assert len(trace_paths("run")) == 3


def test_a_handler_whose_event_raises_is_switched_off(warned):
    failures = []
    bad = type("Bad", (TraceHandler,), {"batch_end": lambda *args: failures.append(1) or 1 / 0})
    trainer(Profiler(EVERY_THIRD, [bad()])).fit()
    assert len(warned) == len(failures) == 1 and "Bad" in warned.pop()
