"""Whatever a host does, in whatever order: nothing raises, spans nest and phases add up."""

import random

import pytest
import torch
from pytest import approx

from composer_loopprof import Profiler, ProfilerAction, load
from composer_loopprof.record.accounts import PHASE
from composer_loopprof.record.demands import Demand
from tests.support.core import open_pass, recording
from tests.support.traces import assert_nested, steps_in


def play(rng, profiler, call, clock):
    streams, spans = [open_pass(call)], [call.timeline.enter(PHASE["other"])]
    markers = [profiler.marker(name) for name in ("a", "b", "forward", "data")]
    accounts = [*PHASE.values(), profiler._recorder.accounts.get("callback", "Log", "end", "callbacks")]

    def recent(items):
        return rng.choice(items[-3:])

    moves = {
        lambda: streams.append(open_pass(call, rng.choice(["train", "eval"]), len(streams))): 2,
        lambda: call.close_pass(recent(streams), is_complete=rng.random() < 0.8): 2,
        lambda: call.end_batches(recent(streams)): 1,
        lambda: call.begin_step(recent(streams), number): 10,
        lambda: call.end_step(
            recent(streams), is_complete=rng.random() < 0.9, has_batch=rng.random() < 0.9
        ): 6,
        lambda: spans.append(call.timeline.enter(rng.choice(accounts))): 10,
        lambda: call.timeline.leave(recent(spans)): 10,
        lambda: recent(streams).switch(rng.choice([None, *accounts])): 5,
        lambda: rng.choice(markers).start(): 6,
        lambda: rng.choice(markers).finish(): 6,
        lambda: rng.choice(markers).instant(): 1,
        lambda: call.tracer.demands.append(Demand("test", rng.randint(1, 3), None)): 0.3,
        lambda: torch.ones(2).exp(): 5,
    }
    for number in range(300):  # noqa: B007
        rng.choices(list(moves), list(moves.values()))[0]()
        clock.advance(rng.choice([0, 10]))


@pytest.mark.parametrize("seed", range(25))
def test_random_event_sequences(seed, clock, warned):
    rng = random.Random(seed)
    profiler = Profiler(
        lambda _: rng.choice(list(ProfilerAction)), torch_prof=seed % 2 == 0, trace_streams=["train", "eval"]
    )
    with recording(profiler) as call:
        began = clock()
        play(rng, profiler, call, clock)
        wall = (clock() - began) / 1e9

    report = load("run").to_dict()
    assert not warned
    assert sum(stream["wall_s"] for stream in report["streams"].values()) == approx(wall, abs=5)
    for stream in report["streams"].values():
        assert sum(row["total_s"] for row in stream["phases"].values()) == approx(stream["wall_s"])
        assert all(row["total_s"] >= 0 for row in (*stream["phases"].values(), *stream["markers"]))
    assert report["traces"]
    for trace in report["traces"]:
        assert steps_in(trace["path"]) == trace["steps"]
        assert_nested(trace["path"])
