"""Markers in unusual places."""

import threading

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from composer_loopprof import Profiler, cyclic_schedule, load
from tests.support.loop import fit
from tests.support.traces import assert_nested, names, spans, trace_paths, traced_steps


def marker_rows():
    return {row["name"]: row for row in load("run").to_dict()["streams"]["train"]["markers"]}


def test_recursion_counts_each_moment_once(clock):
    profiler = Profiler(cyclic_schedule(), folder="run")

    @profiler.marker("descend")
    def descend(depth):
        clock.advance(100)
        return depth and descend(depth - 1)

    fit(profiler, 6, each=lambda _: descend(2))
    row = marker_rows()["descend"]
    assert (row["count"], row["total_s"]) == (18, approx(1800, rel=0.01))
    assert names(*trace_paths("run"), "marker") == ["descend"] * 12


def test_a_marker_lands_on_its_own_thread():
    profiler, thread_ids = Profiler(cyclic_schedule(), folder="run"), []

    @profiler.marker("forward")
    @profiler.marker("shared")
    def work(barrier):
        thread_ids.append(threading.get_native_id())
        barrier.wait()

    def in_threads(step):
        barrier = threading.Barrier(2)
        threads = [threading.Thread(target=work, args=[barrier]) for _ in range(2)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))

    fit(profiler, 6, each=in_threads)
    [path] = trace_paths("run")
    assert sorted(s["tid"] for s in spans(path) if s["name"] == "shared") == sorted(thread_ids[2:10])
    assert marker_rows()["shared"]["count"] == 12
    assert_nested(path)


class Marked:
    def __init__(self, marker):
        self.marker = marker

    def __len__(self):
        return 6

    def __getitem__(self, index):
        with self.marker:
            self.marker.counter({"index": index})
            return index


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_marker_in_a_loaders_worker_does_nothing(start_method, warned):
    profiler = Profiler(cyclic_schedule(), folder="run")
    batches = DataLoader(Marked(profiler.marker("load")), num_workers=1, multiprocessing_context=start_method)
    assert len(list(profiler.iterate(batches))) == 6
    assert traced_steps("run") == [[1, 2, 3, 4]] and not marker_rows() and not warned


def test_a_marker_outside_any_call_does_nothing(warned):
    profiler = Profiler(cyclic_schedule(), folder="run")
    marker = profiler.marker("early")
    with marker:
        marker.instant()
        marker.counter({"value": 1})
    marker.finish()
    marker.start()
    fit(profiler, 6, each=lambda _: marker(id)(0))
    marker.finish()
    assert marker_rows()["early"]["count"] == 6 and not warned


def test_markers_break_no_compiled_graph():
    profiler, graphs = Profiler(cyclic_schedule(), folder="run"), []

    @profiler.marker("decorated")
    def squash(inputs):
        return inputs.sigmoid()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=backend, fullgraph=True)
    def prepare(inputs):
        with profiler.marker("inside"):
            profiler.marker("inside").counter({"sum": inputs.sum()})
            return squash(inputs) + 1

    fit(profiler, 6, each=lambda _: prepare(torch.ones(2)))
    assert len(graphs) == 1 and traced_steps("run") == [[1, 2, 3, 4]]
