"""Cycles under Composer's loop and its evaluators."""

import pytest
import torch
from composer import Evaluator

from composer_loopprof import Profiler, cyclic_schedule, load
from tests.support.composer_job import At, loader, trainer
from tests.support.traces import assert_nested, names, steps_in, trace_paths
from tests.tracing.test_cycles import CASES, assert_traced


@pytest.mark.parametrize(("numbers", "length", "total", "sized"), CASES[:12], ids=str)
def test_traces_hold_exactly_the_active_batches(numbers, length, total, sized):
    def label_the_batch(place):  # torch's own record of which batch it saw
        if place == "forward":
            with torch.profiler.record_function(f"batch {int(job.state.timestamp.batch)}"):
                pass

    profiler = Profiler(cyclic_schedule(*numbers))
    batches = loader(length, sized=sized)
    job = trainer(profiler, on=label_the_batch, train_dataloader=batches, max_duration=f"{total}ba")
    job.fit()
    assert_traced(numbers, length, total)


def test_a_stop_by_a_callback_saves_a_partial_cycle():
    stop = At("batch_end", lambda state: state.timestamp.batch == 3 and state.stop_training())
    trainer(Profiler(cyclic_schedule()), 10, callbacks=[stop]).fit()
    assert [(t["steps"], t["partial"]) for t in load("run").to_dict()["traces"]] == [([1, 2], True)]


def test_an_evaluation_inside_a_cycle_stays_out_of_its_steps():
    batches = loader(2, on=lambda _: torch.ones(1).erfinv())
    trainer(Profiler(cyclic_schedule()), eval_dataloader=batches, eval_interval="2ba").fit()
    [path] = trace_paths("run")
    assert steps_in(path) == [1, 2, 3, 4]
    assert "aten::erfinv" not in names(path)
    assert_nested(path)


def test_the_streams_of_the_call_are_traced():
    profiler = Profiler(cyclic_schedule(active=2))
    evaluators = [Evaluator(label=label, dataloader=loader(4), metric_names=[]) for label in ("a", "b")]
    job = trainer(profiler, eval_dataloader=evaluators)
    job.fit()
    job.eval()
    job.predict(loader(4))
    traces = load("run").to_dict()["traces"]
    assert [(t["stream"], t["steps"]) for t in traces] == [
        (s, [1, 2]) for s in ("train", "a", "b", "predict")
    ]


def test_a_named_evaluator_is_traced_inside_fit():
    trainer(Profiler(cyclic_schedule(), trace_streams=["eval"]), eval_dataloader=loader(6)).fit()
    assert [trace["stream"] for trace in load("run").to_dict()["traces"]] == ["eval"]
