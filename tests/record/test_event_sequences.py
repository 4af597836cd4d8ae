"""Whatever a host does, in whatever order: nothing raises, spans nest and phases add up."""

import random

import pytest
import torch
from pytest import approx

from composer_loopprof import Profiler, ProfilerAction, load
from composer_loopprof.record.labels import PHASE
from composer_loopprof.tracing.requests import TraceRequest
from tests.support.core import open_pass, recorded
from tests.support.traces import assert_nested, steps_in


def play(rng, profiler, recording, clock):
    streams, spans = [open_pass(recording)], [recording.timeline.enter(PHASE["other"])]
    markers = [profiler.marker(name) for name in ("a", "b", "forward", "data")]
    labels = [*PHASE.values(), profiler._recorder.labels.get("callback", "Log", "end", "callbacks")]

    def recent(items):
        return rng.choice(items[-3:])

    moves = {
        lambda: streams.append(open_pass(recording, rng.choice(["train", "eval"]), len(streams))): 2,
        lambda: recording.close_pass(recent(streams), is_complete=rng.random() < 0.8): 2,
        lambda: recording.end_batches(recent(streams)): 1,
        lambda: recording.begin_step(recent(streams), number): 10,
        lambda: recording.end_step(
            recent(streams), is_complete=rng.random() < 0.9, has_batch=rng.random() < 0.9
        ): 6,
        lambda: spans.append(recording.timeline.enter(rng.choice(labels))): 10,
        lambda: recording.timeline.leave(recent(spans)): 10,
        lambda: recent(streams).switch(rng.choice([None, *labels])): 5,
        lambda: rng.choice(markers).start(): 6,
        lambda: rng.choice(markers).finish(): 6,
        lambda: rng.choice(markers).instant(): 1,
        lambda: recording.tracer.requests.append(TraceRequest("test", rng.randint(1, 3), None)): 0.3,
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
    with recorded(profiler) as recording:
        began = clock()
        play(rng, profiler, recording, clock)
        wall = (clock() - began) / 1e9

    report = load("run").to_dict()
    assert not warned
    assert sum(stream["wall_s"] for stream in report["streams"].values()) == approx(wall, abs=5)
    streams = report["streams"].values()
    in_callbacks = sum(row["total_s"] for stream in streams for row in stream["callbacks"])
    assert in_callbacks <= sum(s["phases"].get("callbacks", {}).get("total_s", 0) for s in streams) + 5
    for stream in streams:
        assert all(row["total_s"] >= 0 for row in (*stream["phases"].values(), *stream["markers"]))
    assert report["traces"]
    for trace in report["traces"]:
        assert steps_in(trace["path"]) == trace["steps"]
        assert_nested(trace["path"])
