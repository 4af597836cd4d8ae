"""The file says what is missing, and its times have one meaning."""

import re

import pytest
from playwright.sync_api import expect
from pytest import approx

from benchmarks.simulated import write_run
from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk

from . import runs
from .reading import column, frame, note, painted, press, seconds


def time_of(element):
    return seconds(element.get_attribute("name").rpartition("  ")[2])


def test_a_missing_rank_is_no_all_clear(show, tmp_path):
    def straggle(times):
        times["data"][2] += 0.03

    write_run("run", ranks=4, steps=100, plant=straggle)
    next(tmp_path.glob("run/loopprof/rank00002*")).unlink()
    tab = show("run")
    expect(tab.locator(".notices")).to_contain_text("There is no record of rank 2")
    expect(tab.locator("#findings")).to_contain_text("The others were not checked")


def test_a_record_that_is_cut_short_is_no_all_clear(show, copied):
    [record] = copied.glob("loopprof/*.record")
    header, *chunks = frames.read(record, Chunk)
    record.unlink()
    frames.create(record, header)
    last = max(at for at, chunk in enumerate(chunks) if any(one.kind == "finished" for one in chunk.events))
    for chunk in chunks[:last]:
        frames.append(record, chunk)
    tab = show(copied)
    expect(tab.locator(".notices")).to_contain_text("is cut short")
    expect(tab.locator("main")).not_to_contain_text("killed")
    expect(tab.locator("main")).not_to_contain_text("No finding.")


def test_an_operator_has_one_time_and_each_scope_is_stated(show, trained):
    tab = show(trained)
    press(tab, "tables", "Operators")
    press(tab, "flame", "Operators")
    for card in ("tables", "flame"):
        expect(note(tab, card)).to_contain_text("added up over all 4 traced steps")
    in_table = dict(zip(column(tab), column(tab, 2), strict=True))["aten::addmm"]
    in_frames = tab.locator("#flame g.frame").first.evaluate("""(g) => d3.sum(
        g.__data__.ancestors().at(-1).descendants(),
        ({ data }) => (data.name === "aten::addmm" ? data.seconds : 0),
    )""")
    assert in_frames == approx(seconds(in_table), rel=0.006)
    press(tab, "flame", "Steps 34")
    expect(note(tab, "flame")).to_contain_text("in this cycle only (Steps 34–35)")


@pytest.mark.parametrize(("name", "ms"), [("v100_healthy_ddp", 394), ("tracelens/vllm_graph", 19.1)])
def test_a_flame_graphs_root_is_as_long_as_the_trace(show, gpu_traces, name, ms):
    tab = show(gpu_traces / f"{name}.json.gz")
    press(tab, "flame", "Operators")
    assert time_of(frame(tab, "trace")) == approx(ms / 1000)


def test_the_parts_of_other_are_readable_and_add_up(show):
    def plant(times):
        times["other"] += 0.01

    folder = write_run("run", steps=50, plant=plant)
    other_s = load(folder).to_dict()["streams"]["train"]["phases"]["other"]["total_s"]
    tab = show(folder)
    press(tab, "tables", "Other")
    press(tab, "tables", "Show all")
    assert "From event 3 to the next event" in column(tab)
    assert sum(map(seconds, column(tab, 2))) == approx(other_s, rel=0.006)


def test_the_ninth_cycle_opens(show):
    with Profiler(cyclic_schedule(wait=1, warmup=1, active=1, repeat=0), folder="run") as profiler:
        runs.plain_epoch(profiler, 30)
    tab = show("run")
    tab.locator("#timeline .entries button").nth(8).click()
    expect(note(tab, "timeline")).to_contain_text(re.compile("^Step 5 .*click a span"))


def test_a_cycle_that_is_not_in_the_file_says_how_to_open_it(show, trained, monkeypatch):
    monkeypatch.setattr("composer_loopprof.views.html.MAX_EMBEDDED_CYCLES", 1)
    tab = show(load(trained))
    press(tab, "timeline", re.compile("^Steps 4.5"))
    expect(tab.locator("#timeline .empty")).to_contain_text(f"loopprof report {trained}/torch_traces")


def test_a_gpu_leads_the_page_and_its_timeline(show, on_a_gpu):
    tab = show(on_a_gpu)
    expect(tab.locator("#limit h2")).to_have_text("The data is the limit")
    for part in ("kernels", "data", "copies", "communication"):
        expect(tab.locator(f'#limit [data-key="{part}"]')).to_be_in_viewport(ratio=1)
    expect(tab.locator("#timeline .legend")).to_contain_text("collective")
    assert painted(tab, "timeline", "collective") > 0


def test_an_idle_gpu_looks_idle_and_the_axis_stays(show, gpu_traces):
    tab = show(gpu_traces / "tracelens/h100_bert_small.json.gz")
    tab.locator("#timeline .plot").press("ArrowRight")
    expect(tab.get_by_role("tooltip")).to_contain_text(re.compile("(kernel|copy).*takes"))
    assert tab.locator("#timeline .viewer").evaluate("viewer => viewer.scrollTop") == 0
    inked = tab.locator("#timeline .plot canvas").evaluate("""(canvas) => {
        const { data } = canvas.getContext("2d").getImageData(0, 30, canvas.width, 1);
        return d3.mean(data.filter((_, at) => at % 4 === 3)) / 255;
    }""")
    assert 0.03 < inked < 0.15
    tab.locator("#timeline .viewer").evaluate("viewer => { viewer.scrollTop = 900; }")
    tab.locator("#timeline").scroll_into_view_if_needed()
    expect(tab.locator("#timeline .ruler")).to_be_in_viewport()
