"""What the single file holds, and what it must not."""

import gzip
import json
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.analysis.modules import without_overlap
from composer_loopprof.analysis.ranks import RankSteps
from composer_loopprof.views import html as page
from composer_loopprof.views.html import series, timelines, traces
from tests.support.cuda_trace import CudaTrace
from tests.support.traces import spans, trace_paths

from . import runs
from .reading import page_of, parts


def kinds(html):
    return sorted(name.partition("-")[0] for name in parts(html))


def test_without_scripts_it_shows_the_text_report(html_of, trained):
    html = html_of(trained)
    assert str(load(trained)) in unescape(html)
    assert not any(name in html for name in (runs.CALLBACK, runs.RUN, runs.STREAM))


def test_it_carries_the_licences_of_its_libraries(html_of, trained):
    licences, html = list(Path(page.__file__).parent.glob("vendor/*/LICENSE")), html_of(trained)
    assert len(licences) == 3
    assert all(licence.read_text(encoding="utf-8") in html for licence in licences)


def test_traces_stay_within_the_limit_and_drawings_come_first(html_of, trained, monkeypatch):
    def stored(html):
        lines = [line for line in html.splitlines() if 'gzip" id="' in line and 'id="page"' not in line]
        return [len(line.partition(">")[2].removesuffix("</script>")) for line in lines]

    sizes = stored(whole := html_of(trained))
    assert kinds(whole) == ["cycle", "cycle", "page", "trace", "trace"]
    for limit, expected in ((sum(sizes) - 1, 3), (sum(sizes[:2]), 2), (sizes[0], 1), (10, 0)):
        monkeypatch.setattr(page, "MAX_EMBEDDED_BYTES", limit)
        assert stored(html := html_of(trained)) == sizes[:expected]
        assert ["no room" in cycle["absence"] for cycle in page_of(html)["cycles"]] == [
            expected < 1,
            expected < 2,
        ]


def test_the_newest_cycles_are_embedded(html_of, trained, monkeypatch):
    monkeypatch.setattr(page, "MAX_EMBEDDED_CYCLES", 1)
    cycles = page_of(html_of(trained))["cycles"]
    assert [(cycle["steps"], bool(cycle["absence"])) for cycle in cycles] == [("34-35", False), ("4-5", True)]


def test_a_trace_that_unpacks_to_too_much_is_not_read(html_of, copied, monkeypatch):
    monkeypatch.setattr(traces, "MAX_JSON_BYTES", 10**6)
    trace_paths(copied)[1].write_bytes(gzip.compress(b'{"traceEvents": []' + b" " * 10**6 + b"}"))
    assert "limit of 1 MB of JSON" in page_of(html_of(copied))["cycles"][0]["absence"]


def test_no_trace_from_outside_the_folder_is_embedded(html_of, copied):
    outside = Path(shutil.copy(trace_paths(copied)[0], copied.parent / "copied-private.json"))
    (copied / "link.json").symlink_to(outside)
    (copied / "linked").symlink_to(outside.parent)
    paths = (outside, f"../{outside.name}", "link.json", f"linked/{outside.name}", "torch_traces")
    runs.point_notes_at(copied, *paths)
    html = html_of(copied)
    assert kinds(html) == ["page"]
    assert ["not a file inside" in cycle["absence"] for cycle in page_of(html)["cycles"]] == [True] * len(
        paths
    )


def test_a_file_in_the_folder_that_is_no_trace_is_not_embedded(html_of, copied):
    (copied / "settings.json").write_text('{"password": "hunter2"}')
    runs.point_notes_at(copied, "settings.json")
    html = html_of(copied)
    assert kinds(html) == ["page"]
    assert b"hunter2" not in parts(html)["page"]


@pytest.mark.parametrize("pattern", ["loopprof", "loopprof/*.record", "loopprof/*.cycles"])
def test_a_record_from_outside_the_folder_is_not_shown(loopprof, copied, pattern):
    [path] = copied.glob(pattern)
    path.symlink_to(path.rename(copied.parent / path.name))
    shown = page_of(html := loopprof("report", copied, "--format=html")[1])
    assert (shown["run"], shown["streams"], kinds(html)) == (None, [], ["page"])
    assert "link out of the run folder" in shown["notices"][0]
    assert "ITERATION_COMPLETED" not in html


def test_the_folder_itself_may_be_a_link(html_of, trained):
    Path("latest").symlink_to(trained)
    assert kinds(html_of("latest")).count("trace") == 2


def labelled(timeline):
    rows = [row for track in timeline["tracks"] for row in track["rows"]]
    return [(*timeline["labels"][label], length) for row in rows for _, length, label in row]


def test_a_timeline_has_the_spans_of_its_trace(html_of, trained, monkeypatch):
    def drawn():
        [drawing] = [part for name, part in parts(html_of(path)).items() if name.startswith("cycle")]
        return json.loads(drawing)["timeline"]

    path = trace_paths(trained)[0]
    products = sorted(span["dur"] for span in spans(path) if span["name"] == "aten::addmm")
    shown = labelled(drawn())
    assert sorted(span for span in shown if span[0] == "aten::addmm") == [
        ("aten::addmm", "cpu_op", "forward", length) for length in products
    ]
    monkeypatch.setattr(timelines, "MAX_SPANS", 10)
    assert (len(labelled(cut := drawn())), cut["left_out"]) == (10, len(shown) - 10)


def test_steps_that_begin_inside_frames_stay_in_one_row_and_kernels_on_one_stream():
    trace = CudaTrace()
    for step in range(4):
        start = 1000.0 * step
        trace.add("user_annotation", f"ProfilerStep#{step}", start, 1000)
        for depth in range(3):
            trace.add("python_function", f"profiler.py({depth}): step", start - 9 + depth, 20 - 2 * depth)
        trace.now = start + 100
        trace.free_at = 0
        trace.launch(300, "void at::native::elementwise_kernel<128, MulFunctor<float>>(int)", "aten::mul")
        trace.add("kernel", "early", trace.free_at - 3, 10, pid=0)
    for kernel in (event for event in trace.events if event["cat"] == "kernel"):
        kernel["tid"] = "stream 7"
    timeline = timelines.trace_timeline(trace.tree())
    gpu, host = timeline["tracks"]
    assert (gpu["name"], len(gpu["rows"])) == ("GPU 0, stream 7", 1)
    assert timeline["labels"][gpu["rows"][0][0][2]][0] == "aten::mul · MulFunctor"
    assert [timeline["labels"][label][1] for _, _, label in host["rows"][0]].count("step") == 4


def test_a_module_that_calls_the_model_has_only_its_own_share():
    def row(name, kind, seconds):
        return {"name": name, "type": kind, "forward_s": seconds, "backward_s": 0.0, "flops": None}

    rows = [row("", "Sequential", 10), row("0", "Linear", 8), row("1", "GELU", 1), row("Loss", "Loss", 10)]
    assert [one["forward_s"] for one in without_overlap(rows)] == [10, 8, 1, 1]


def test_each_slowest_step_has_a_timeline_as_long_as_itself(html_of, trained):
    streams = [
        *page_of(html_of(trained))["streams"],
        *page_of(html_of(write_run("no_trees", steps=30)))["streams"],
    ]
    slowest = [slow for stream in streams for slow in stream["slowest_steps"]]
    assert len(slowest) == 10 + 4 + 10
    for slow in slowest:
        assert slow["timeline"]["length"] / 1e6 == pytest.approx(slow["seconds"], rel=0.01)
    assert ("[/bold]", "marker", "forward") in [span[:3] for span in labelled(slowest[0]["timeline"])]


def test_counters_lie_on_the_axis_of_steps_and_keep_their_extremes(html_of, monkeypatch):
    def plant(times):
        times["rss_gb"][0, 300:330], times["rss_gb"][0, 700:730] = 9, 1

    monkeypatch.setattr(series, "MAX_SAMPLE_GROUPS", 3)
    [stream] = page_of(html_of(write_run("run", plant=plant)))["streams"]
    memory = stream["counters"]["memory/process/rss_gb"]
    assert len(memory["y"]) <= 6
    assert 299 <= memory["x"][memory["y"].index(9)] <= 330
    assert 699 <= memory["x"][memory["y"].index(1)] <= 730


@settings(max_examples=20)
@given(st.integers(2, 400), st.integers(1, 1500), st.data())
def test_the_heat_map_keeps_one_late_step_of_one_rank(ranks, steps, data):
    rank, step = data.draw(st.integers(0, ranks - 1)), data.draw(st.integers(0, steps - 1))
    lateness = np.zeros((ranks, steps), np.float32)
    lateness[rank - 1] = np.nan
    lateness[rank, step] = 0.5
    shown = series.heat_map(RankSteps(list(range(ranks)), np.arange(steps) + 7, lateness, {}), 0.1)
    late, names, numbers = (np.array([row[key] for row in shown["rows"]]) for key in ("late", "rank", "step"))
    assert late.shape[0] <= series.MAX_HEAT_ROWS and late.shape[1] <= series.MAX_HEAT_COLUMNS
    assert (names[late > 0], numbers[late > 0], late[late > 0]) == ([rank], [step + 7], [500_000])
    assert shown["latest"][0]["rank"] == rank
