"""The single file, in a browser that can reach nothing else."""

import gzip
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.simulated import write_run
from composer_loopprof import Profiler
from tests.support.processes import wait_for
from tests.support.traces import trace_paths

from . import runs
from .reading import choose_stream, column, drag, frame, note, painted, point, press


def test_findings_lead_and_each_stream_has_its_phases(show, trained):
    tab = show(trained)
    report = tab.report
    assert tab.locator("h2:visible").all_inner_texts() == [
        "What to fix",
        "Where the time goes",
        "Where the memory goes",
        "Up close",
    ]
    shown = tab.locator("#findings li").all_inner_texts()
    assert len(shown) == len(report["findings"]) > 0
    for text, finding in zip(shown, report["findings"], strict=True):
        assert finding["evidence"] in text
    assert tab.locator("#phases h4").all_inner_texts() == ["train", runs.STREAM]
    share = report["streams"]["train"]["phases"]["data"]["share"]
    widths = [tab.locator(part).first.bounding_box()["width"] for part in (".shares div", ".shares")]
    assert widths[0] / widths[1] == pytest.approx(share, abs=0.005)


def test_steps_are_stacked_by_phase_and_zoom(show, trained):
    tab = show(trained)
    expect(note(tab, "steps")).to_contain_text(f"All 60 steps · slowest in view: step {runs.STALLED_STEP}")
    assert painted(tab, "steps", "data") / painted(tab, "steps", "forward") == pytest.approx(5 / 3, rel=0.15)
    assert painted(tab, "steps", "alarm") > 0, "the stall is cut off, and marked"
    assert painted(tab, "steps", "accent") > 0, "traced steps are marked"

    point(tab, tab, "steps", (runs.STALLED_STEP + 0.5) / 60)
    expect(tab.get_by_role("tooltip")).to_contain_text(
        re.compile(r"Step 47: 2\d\d s.*epoch 1.*callbacks2\d\d s")
    )
    drag(tab, tab, "steps", 0.105, 0.495)
    expect(note(tab, "steps")).to_contain_text("24 of 60 steps")
    press(tab, "steps", "Zoom in")
    expect(note(tab, "steps")).to_contain_text(re.compile("^1[23] of 60 steps"))
    tab.locator("#steps .u-over").first.dblclick()
    expect(note(tab, "steps")).to_contain_text("All 60 steps")

    cut_off = painted(tab, "steps", "data")
    press(tab, "steps", "Full height")
    assert painted(tab, "steps", "data") < cut_off / 4

    choose_stream(tab, runs.STREAM)
    expect(note(tab, "steps")).to_contain_text("All 4 steps")


def test_tables_sort_by_numbers_and_by_names(show, trained):
    tab = show(trained)
    press(tab, "tables", "Callbacks")
    assert column(tab) == [runs.CALLBACK, "quick"]
    press(tab, "tables", "Total")
    assert column(tab) == ["quick", runs.CALLBACK]
    press(tab, "tables", "Markers")
    planted = [name for name in column(tab) if name != "garbage collection"]  # which comes when it will
    assert planted[1:] == list(reversed(runs.MARKERS))
    tab.get_by_role("columnheader", name="Marker").click()
    by_name = column(tab)
    assert by_name[-1] == "process_function"
    tab.get_by_role("columnheader", name="Marker").click()
    assert column(tab) == by_name[::-1]
    press(tab, "tables", "Operators")
    tab.get_by_role("columnheader", name="Calls").click()
    calls = list(map(int, column(tab, 4, ":not(.rest)")))
    assert calls == sorted(calls, reverse=True) and calls[0] > calls[-1]


def test_the_flame_graph_reaches_operators_and_zooms(show, trained):
    tab = show(trained)
    press(tab, "flame", "Steps 34")
    expect(frame(tab, "aten::addmm")).to_be_attached()
    levels = [
        frame(tab, name).evaluate("g => g.__data__.depth") for name in ("train", "2 steps", "forward", "=1+1")
    ]
    assert levels == [0, 1, 2, 3]
    frame(tab, "forward").dispatch_event("click")
    whole = float(frame(tab, "train").get_attribute("width"))
    wait_for(lambda: abs(float(frame(tab, "forward").get_attribute("width")) - whole) < 0.5)
    press(tab, "flame", "Whole run")
    expect(frame(tab, f"{runs.CALLBACK} at ITERATION_COMPLETED")).to_be_attached()


def test_a_cycle_zooms_and_downloads(show, trained):
    tab = show(trained)
    press(tab, "timeline", re.compile("^Steps 4.5"))
    expect(note(tab, "timeline")).to_contain_text(trace_paths(trained)[0].name)
    chart = tab.locator("#timeline .plot")
    expect(chart).to_have_attribute("aria-label", re.compile(r"^(.*) of \1$"))
    assert painted(tab, "timeline", "frame") > 0
    drag(tab, tab, "timeline", 0.1, 0.3)
    expect(chart).not_to_have_attribute("aria-label", re.compile(r"^(.*) of \1$"))
    with tab.expect_download() as download:
        press(tab, "timeline", "Download trace")
    assert download.value.suggested_filename == f"{trace_paths(trained)[0].name}.gz"
    assert gzip.decompress(download.value.path().read_bytes()) == trace_paths(trained)[0].read_bytes()


def test_a_slowest_step_opens_as_a_timeline(show, trained):
    tab = show(trained)
    press(tab, "timeline", f"Step {runs.STALLED_STEP}")
    expect(note(tab, "timeline")).to_contain_text(f"Step {runs.STALLED_STEP} · {runs.CALLBACK}")
    lines = (tab.locator("#timeline .plot .u-over").bounding_box()["height"] + 10) // 20
    point(tab, tab, "timeline", 0.5, 2.5 / lines)
    expect(tab.get_by_role("tooltip")).to_contain_text(re.compile(f"{runs.CALLBACK} at .*takes20\\d s"))
    expect(tab.get_by_role("button", name="Download trace")).to_be_hidden()


def test_names_stay_text(show, trained):
    tab = show(trained)
    assert tab.locator("h1").inner_text() == runs.RUN
    assert tab.title() == f"{runs.RUN} · loopprof"
    press(tab, "tables", "Markers")
    for name in (runs.CALLBACK, runs.STREAM, *runs.MARKERS):
        assert name in tab.locator("main").text_content()
    assert tab.locator("img, h3 i, td b, button i:not(.swatch)").count() == 0


def test_it_is_dark_on_request_and_fits_a_phone(show, trained):
    tab = show(trained)
    light = tab.locator("#steps canvas").first.evaluate("canvas => canvas.toDataURL()")
    tab.get_by_role("button", name="Light or dark").click()
    expect(tab.locator("body")).to_have_css("background-color", "rgb(16, 19, 25)")
    assert tab.locator("#steps canvas").first.evaluate("canvas => canvas.toDataURL()") != light
    tab.set_viewport_size({"width": 380, "height": 700})
    try:
        expect(tab.locator("#steps .uplot").first).to_have_css("width", "334px")
        assert tab.evaluate("document.documentElement.scrollWidth") == 380
        tab.locator("nav.bar .segments button").last.evaluate("button => button.append('x'.repeat(60))")
        assert tab.get_by_role("combobox", name="Phase").bounding_box()["width"] > 60
        tab.reload()
        expect(tab.locator("html")).to_have_attribute("data-theme", "dark")
    finally:
        tab.set_viewport_size({"width": 1200, "height": 900})


def test_the_heat_map_shows_the_late_rank(show):
    def plant(times):
        times["data"][5, 50:] += 0.03

    tab = show(write_run("ranks", ranks=8, steps=100, plant=plant))
    expect(tab.locator("#ranks .legend li").nth(1)).to_contain_text("rank 5")
    assert painted(tab, "ranks", "heat-2") > 0
    point(tab, tab, "ranks", 0.755, 5.5 / 8)
    expect(tab.get_by_role("tooltip")).to_contain_text(re.compile(r"Rank 5, step 75late by3\d"))
    assert painted(tab, "steps", "backward") > 0
    expect(tab.locator(".counter:visible")).to_contain_text("Process memory")


def test_a_spike_in_a_long_run_is_drawn(show, monkeypatch):
    def plant(times):
        times["checkpoint"][0, 3217] += 0.1

    monkeypatch.setattr("composer_loopprof.views.html.series.MAX_STEP_GROUPS", 1000)
    tab = show(write_run("long", steps=5001, plant=plant))
    expect(note(tab, "steps")).to_contain_text(
        re.compile(r"slowest of \d+ · slowest in view: step 3,217, 1[45]\d ms")
    )
    assert painted(tab, "steps", "checkpoint") > 0
    expect(tab.locator("#ranks")).to_be_hidden()


def test_a_lone_trace(show, trained):
    tab = show(trace := trace_paths(trained)[0])
    assert tab.locator("h1").inner_text() == trace.name
    expect(tab.get_by_role("button", name="Download trace")).to_be_visible()
    assert tab.locator("header h3:visible").all_inner_texts() == [
        "Breakdown",
        "The peak",
        "Flame graph",
        "Timeline",
    ]
    assert "aten::addmm" in column(tab)


def test_a_folder_of_plain_traces(show, gpu_traces):
    tab = show(gpu_traces / "dlrm_8_ranks")
    assert tab.locator("h1").inner_text() == "dlrm_8_ranks"
    expect(tab.locator("#findings")).to_contain_text("The others wait for rank 7")
    press(tab, "findings", "the timeline on rank 7")
    expect(tab.locator(".masthead .note")).to_contain_text("Tesla V100-SXM2-32GB · rank 7 of 8")
    expect(note(tab, "timeline")).to_contain_text("Step 10 of rank 7")
    expect(tab.locator("#timeline .plot")).to_be_in_viewport()
    press(tab, "flame", "of rank 7")
    expect(note(tab, "flame")).to_contain_text("only (Step 10 of rank 7)")


def test_a_run_without_steps(show):
    with Profiler(folder="empty"):
        pass
    tab = show("empty")
    expect(tab.locator(".notices")).to_contain_text("No step has been timed.")
    expect(tab.locator("#steps, #findings").filter(visible=True)).to_have_count(0)


def test_a_run_that_is_refused_says_why(show, trained):
    Path("loopprof").symlink_to(trained / "loopprof")
    tab = show(".")
    expect(tab.locator(".notices")).to_contain_text("link out of the run folder")
    expect(tab.locator("h2:visible")).to_have_count(0)


def test_a_damaged_folder_shows_what_is_left(show, copied):
    removed, damaged = trace_paths(copied)
    removed.unlink()
    damaged.write_text('{"traceEvents": [{"ph"')
    with next(copied.glob("loopprof/*.record")).open("ab") as record:
        record.write(b"not a frame")
    tab = show(copied)
    expect(tab.locator(".notices")).to_contain_text("is damaged after byte")
    expect(note(tab, "timeline")).to_contain_text(f"Step {runs.STALLED_STEP}")
    expect(tab.locator("#timeline").get_by_role("button", name="Steps")).to_have_count(1)
    press(tab, "timeline", "Steps")
    expect(tab.locator("#timeline .empty")).to_contain_text("The trace cannot be read")
    assert painted(tab, "steps", "data") > 0


def test_a_remote_folder_names_its_traces(show, trained):
    tab = show(trained.as_uri())
    press(tab, "timeline", "Steps 34")
    expect(tab.locator("#timeline .empty")).to_contain_text(
        f"remote storage, at {trained.as_uri()}/torch_traces"
    )
