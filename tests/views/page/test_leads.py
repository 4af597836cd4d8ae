"""From a finding to its evidence, by mouse, keyboard and touch."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.simulated import write_run
from composer_loopprof.store import frames
from composer_loopprof.store.schema import QUANTITY, Chunk, pack
from tests.analysis.support import add
from tests.support import browser
from tests.support.processes import wait_for

from . import runs
from .reading import choose_stream, column, frame, note, point, press, seconds

pytestmark = pytest.mark.usefixtures("on_a_free_machine")


def test_a_finding_opens_its_line_whose_source_stays_text(show, coded):
    tab = show(coded)
    expect(tab.locator("#findings .where").first).to_contain_text(re.compile(r"runs.py:\d+ in __getitem__"))
    press(tab, "findings", "the line")
    row = tab.locator("#tables [aria-current]")
    expect(row).to_be_in_viewport()
    expect(row).to_be_focused()
    expect(row).to_contain_text(re.compile(r'time.sleep\(len\("<b>slow</b>"\).*dataworker'))
    assert tab.locator("code b").count() == 0
    expect(frame(tab, "loader workers")).to_be_attached()
    tab.locator('#flame g[name^="SlowSamples.__getitem__"]').first.click()
    expect(tab.locator("#flame .readout code")).to_contain_text("<b>slow</b>")


def test_a_finding_opens_its_row_and_its_step(show, trained):
    tab = show(trained)
    choose_stream(tab, runs.STREAM)
    press(tab, "findings", runs.CALLBACK)
    expect(tab.locator("#tables [aria-current]")).to_contain_text(runs.CALLBACK)
    press(tab, "findings", f"step {runs.STALLED_STEP}")
    expect(note(tab, "timeline")).to_contain_text(f"Step {runs.STALLED_STEP} · {runs.CALLBACK}")
    expect(tab.locator("#timeline .plot")).to_be_in_viewport()


def test_a_finding_opens_its_module_in_the_tree(show, monkeypatch):
    with monkeypatch.context() as patch:
        runs.train_with_a_sync("run", patch)
    tab = show("run")
    press(tab, "findings", "module 0.0")
    expect(row := tab.locator("#tables [aria-current]")).to_be_in_viewport()
    expect(row).to_contain_text(re.compile("^020 ms.*Gate$"))
    press(tab, "tables", "(the model)")
    assert column(tab) == ["(the model)"]


def test_a_phase_filters_the_tables_and_the_flame_graph(show, coded):
    tab = show(coded)
    press(tab, "phases", "backward")
    press(tab, "tables", "Modules")
    backward_s = tab.report["streams"]["train"]["modules"][0]["backward_s"]
    assert seconds(column(tab, 2)[0]) == pytest.approx(backward_s, rel=0.006)
    press(tab, "tables", "Operators")
    press(tab, "flame", "Operators")
    assert set(column(tab, 3)) == {"backward"}
    expect(frame(tab, "backward")).to_be_attached()
    expect(frame(tab, "forward")).not_to_be_attached()
    tab.go_back()
    expect(frame(tab, "train")).to_be_attached()
    assert len(set(column(tab, 3))) > 1


def test_a_bar_or_a_number_opens_its_step(show, trained):
    tab = show(trained)
    chart = tab.locator("#timeline .plot")
    # The shorter step, since a busy machine can stretch the other to nearly the whole cycle.
    events = json.loads(min(trained.rglob("*.pt.trace.json")).read_text())["traceEvents"]
    length = {event["name"]: event.get("dur") for event in events}
    shorter = min(4, 5, key=lambda step: length[f"ProfilerStep#{step}"])
    for step, title in ((shorter, "Steps 4–5"), (20, "Step 20 ")):
        point(tab, tab, "steps", (step + 0.5) / 60)
        tab.mouse.down()
        tab.mouse.up()
        expect(note(tab, "timeline")).to_contain_text(title)
        expect(chart).to_be_in_viewport()
        # A cycle is zoomed to the step.
        expect(chart).to_have_attribute(
            "aria-label", re.compile(r"^(.*) of " + (r"\1$" if step == 20 else r"(?!\1$)"))
        )
    press(tab, "tables", "Callbacks")
    press(tab, "tables", re.compile(f"^{runs.STALLED_STEP}$"))
    expect(note(tab, "timeline")).to_contain_text(f"Step {runs.STALLED_STEP} ")


def test_switching_stream_or_theme_keeps_the_cycle_and_the_zoom(show, trained):
    def is_zoomed():
        part, whole = (float(frame(tab, name).get_attribute("width")) for name in ("data", "train"))
        return abs(part - whole) < 0.5

    tab = show(trained)
    press(tab, "timeline", re.compile("^Steps 4.5"))
    expect(chart := tab.locator("#timeline .plot")).to_be_visible()
    for card in ("timeline", "steps"):
        press(tab, card, "Zoom in")
    press(tab, "flame", "Whole run")
    # A click is lost if the page moves under it, as it may while the cycle loads.
    wait_for(lambda: frame(tab, "data").click() or is_zoomed())
    label = chart.get_attribute("aria-label")
    choose_stream(tab, runs.STREAM)
    tab.get_by_role("button", name="Light or dark").click()
    choose_stream(tab, "train")
    tab.get_by_role("button", name="Light or dark").click()
    expect(note(tab, "timeline")).to_contain_text("Steps 4–5")
    expect(chart).to_have_attribute("aria-label", label)
    expect(note(tab, "steps")).to_contain_text("30 of 60 steps")
    wait_for(is_zoomed)


def test_bars_frames_and_spans_are_read_by_keyboard(show, trained):
    tab = show(trained)
    tip, keys = tab.get_by_role("tooltip"), tab.keyboard
    tab.locator("#steps").get_by_role("button", name="Show all").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        keys.press(key)
    expect(tip).to_contain_text("Step 2: 9")
    keys.press("Escape")
    expect(tip).to_be_hidden()
    expect(tab.locator("#steps .ring").first).to_be_in_viewport()
    keys.press("Enter")
    expect(note(tab, "timeline")).to_contain_text("Step 2 ")

    press(tab, "timeline", f"Step {runs.STALLED_STEP}")
    tab.locator("#timeline .entries button").last.focus()
    keys.press("Tab")
    expect(tip).to_contain_text(f"step {runs.STALLED_STEP}")
    keys.press("ArrowDown")
    expect(tip).to_contain_text("dataphasetakes5")
    expect(tab.locator("#timeline .plot .ring")).to_be_in_viewport()

    press(tab, "flame", "Whole run")
    tab.locator("#flame .segments button").last.focus()
    for key in ("Tab", "ArrowDown"):
        keys.press(key)
    expect(tip).to_contain_text("dataphase")
    keys.press("ArrowRight")
    keys.press("Enter")
    expect(tab.locator("#flame .readout")).to_contain_text("callbacks")
    expect(frame(tab, "callbacks")).to_be_focused()
    expect(frame(tab, "callbacks")).to_be_in_viewport()


def test_a_long_kernel_name_is_read_by_touch_on_a_phone(show, chromium, gpu_traces):
    phone = browser.new_tab(chromium, "file://", viewport={"width": 390, "height": 800}, has_touch=True)
    show(gpu_traces / "tracelens/h100_bert_small.json.gz", phone)
    row = max(phone.report["trace"]["kernels"][:10], key=lambda row: len(row["short_name"]))
    name = row["short_name"]
    cell = phone.locator("#tables").get_by_role("button", name=f"{row['operator']} · {name}", exact=True)
    is_cut = "node => node.scrollWidth > node.clientWidth"
    assert len(name) > 50 and cell.evaluate(is_cut)
    cell.tap()
    assert not cell.evaluate(is_cut)
    phone.locator("#flame").get_by_role("button", name=name).first.tap()
    expect(phone.locator("#flame .readout b")).to_have_text(name)
    assert phone.evaluate("document.documentElement.scrollWidth") == 390
    assert phone.errors == []
    phone.context.close()


def test_an_unknown_cost_is_not_called_none(show):
    write_run("run", 1, 200, add("rss_gb", [step / 100 for step in range(200)]))
    entries = np.array([(100, 0, 5), (100, 1, 1)], QUANTITY)
    chunk = Chunk(quantity_names=["graph_nodes", "tracemalloc"], quantities=pack(entries))
    frames.append(next(Path("run/loopprof").glob("*.record")), chunk)
    tab = show("run")
    expect(tab.locator('#findings [data-key^="debug_mode"] .stake')).to_have_text("Unknowncost not measured")
    expect(tab.locator('#findings [data-key^="memory_growth"] .stake')).to_have_text("Riskno time lost yet")
