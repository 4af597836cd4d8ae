"""The tab follows jobs and folders as they change, and keeps the reader's place."""

import os
import re
import shlex
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.simulated import write_run
from composer_loopprof import Profiler, cyclic_schedule, load
from composer_loopprof.analysis.report import empty_report
from composer_loopprof.analysis.results import Analysis
from composer_loopprof.views.closing import closing_words
from tests.support import browser, forked
from tests.support.processes import tensorboard, wait_for

from . import runs
from .reading import choose_stream, frame, note, our_frame, press

# Under a name that torch's own tab does not load.
UNSEEN = {"torch_prof_filename": "{batch}.json"}


def pick(page, name, option):
    page.get_by_role("combobox", name=name).select_option(option)


def run_once(folder, steps, **options):
    with Profiler(folder=folder, **(options or {"torch_prof": False})) as profiler:
        runs.plain_epoch(profiler, steps)


def job(folder, ending):
    def read_from_a_dead_mount():
        time.sleep(600)

    with Profiler(torch_prof=False, folder=folder) as profiler:
        for step in profiler.iterate(range(10)):
            if step == 3 and ending == "raises":
                raise KeyError("label")
            if step == 3:
                read_from_a_dead_mount()


def test_a_job_that_hangs_and_is_then_killed(board, choose, loopprof):
    forked.start_server()  # the tab's requests wait for this thread, and it backs off after a slow one
    folder, page = board.logs / "hangs", choose("hangs")
    state = page.locator("#state")
    with forked.started(job, folder, "hangs") as [process]:
        wait_for(lambda: any(folder.glob("loopprof/*.heartbeat")))
        expect(state).to_contain_text(re.compile(r"^StuckIn other for \d.* s, at step 3 of train"))
        expect(state.locator("pre")).to_contain_text("in read_from_a_dead_mount")
        expect(page.locator("#findings")).not_to_contain_text("No finding")
        summary = load(folder)
        assert summary.to_dict()["state"] == "stuck" and " stuck " in loopprof("status", folder)[1]
        assert "in read_from_a_dead_mount" in str(summary).partition("\n\n")[0]
        process.kill()
        expect(state).to_contain_text(re.compile(r"^Gone.* s ago, at step 3 of train"))
    expect(page.locator(".notices")).to_contain_text("the job was killed")
    expect(state).not_to_have_text(state.text_content())  # its age goes on
    assert load(folder).to_dict()["state"] == "gone"


def test_a_job_that_raises(board, choose):
    with forked.started(job, board.logs / "raises", "raises") as processes:
        assert forked.exit_codes(processes) == [1]
    state = choose("raises").locator("#state")
    expect(state).to_contain_text(
        re.compile(r"^FailedKeyError ended the job .*cut short .*s ago, at step 3 of train")
    )


def test_a_live_update_moves_nothing(board, choose):
    schedule = cyclic_schedule(warmup=1, active=1, repeat=0, wait=1)
    with Profiler(schedule, folder=board.logs / "live", **UNSEEN) as profiler:
        runs.plain_epoch(profiler, 24)
        page = choose("live")
        cycles = page.locator("#timeline .entries").first.get_by_role("button")
        expect(page.locator("#state")).to_contain_text("Running")
        expect(cycles).to_have_count(8)
        expect(note(page, "steps")).to_contain_text("All 24 steps")  # they may come later than the cycles
        press(page, "steps", "Zoom in")
        cycles.last.click()
        press(page, "flame", "Operators")
        frame(page, "other").dispatch_event("click")
        expect(page.locator("#timeline .plot")).to_be_visible()
        press(page, "timeline", "Zoom in")
        cycles.nth(6).focus()

        def place():
            return page.locator("body").evaluate("""() => [
                document.activeElement.textContent,
                document.activeElement.offsetTop - document.activeElement.parentNode.scrollTop
                    - document.activeElement.parentNode.offsetTop,
                document.querySelector("#timeline .note").textContent,
                document.querySelector("#timeline .plot").ariaLabel,
                document.querySelector("#flame .readout:not([hidden]) b").textContent,
            ]""")

        before = place()
        runs.plain_epoch(profiler, 6)
        expect(note(page, "steps")).to_contain_text("12 of 30 steps")
        expect(cycles).to_have_count(10)
        assert place() == before
    expect(page.locator("#state")).to_contain_text("Finished")


def test_the_address_keeps_folder_rank_and_stream(board_tab, choose):
    page = choose("ranks/1")
    pick(page, "Rank", "1")
    facts = page.locator(".masthead .note")
    expect(facts).to_contain_text("rank 1 of 2")
    choose_stream(choose("a/<b>trained"), runs.STREAM)
    board_tab.reload()
    expect(note(page, "steps")).to_contain_text("All 4 steps")
    expect(board_tab).to_have_title("a/<b>trained · loopprof")
    board_tab.go_back()
    expect(note(page, "steps")).to_contain_text("All 60 steps")
    board_tab.go_back()
    expect(facts).to_contain_text(re.compile("^ranks/1 .*rank 1 of 2"))
    expect(page.get_by_role("combobox", name="Rank")).to_have_value("1")


def test_it_follows_tensorboard_into_the_dark_and_rests_behind_another_tab(board_tab, choose):
    page = choose("ranks/0")
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    board_tab.get_by_role("button", name="light or dark theme").click()
    board_tab.get_by_role("menuitem", name="Dark").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")

    board_tab.get_by_role("tab", name="pytorch_profiler").click()
    expect(board_tab.locator('iframe[src*="name=loopprof"]')).to_be_hidden()
    polls = []
    board_tab.wait_for_timeout(200)
    board_tab.on("request", count := lambda request: "loopprof/folders" in request.url and polls.append(1))
    board_tab.wait_for_timeout(1500)
    board_tab.remove_listener("request", count)
    board_tab.get_by_role("tab", name="Loopprof").click()
    board_tab.errors.clear()  # torch's tab asks the internet for scripts
    board_tab.blocked.clear()
    assert not polls
    expect(page.locator(".masthead .note")).to_contain_text("ranks/0 · ")
    expect(board_tab).to_have_url(re.compile("#loopprof&.*folder=ranks%2F0"))


def test_a_folder_of_plain_traces_has_a_rank_picker(board, board_tab, choose, gpu_traces):
    # Under names that torch's own tab does not load.
    (plain := Path("plain")).mkdir()
    for at, trace in enumerate((gpu_traces / "dlrm_8_ranks").glob("*.gz")):
        shutil.copy(trace, plain / f"{at}.json.gz")
    plain.rename(board.logs / "plain")
    page = our_frame(board_tab)
    pick(page, "Folder", "plain")
    expect(page.get_by_role("combobox", name="Rank").locator("option")).to_have_count(8)
    for rank, go_there in (
        (7, lambda: press(page, "findings", "on rank 7")),
        (3, lambda: pick(page, "Rank", "3")),
    ):
        go_there()
        expect(page.locator(".masthead .note")).to_contain_text(f"rank {rank} of 8")
        expect(note(page, "timeline")).to_contain_text(f"of rank {rank}")
        expect(page.get_by_role("combobox", name="Rank")).to_have_value(str(rank))
    kernels = load(board.logs / "plain", rank=3).to_dict()["trace"]["gpu"]["kernels"]
    expect(page.locator('#limit [data-key="kernels launched"] b')).to_have_text(f"{kernels}")


def test_a_rank_that_has_gone_leaves_the_pickers(board, choose):
    page = choose("shrinks")
    pick(page, "Rank", "1")
    run_once(board.logs / "shrinks", 12)
    expect(page.locator(".notices")).to_contain_text("no record of rank 1")
    expect(page.locator("article:visible")).to_have_count(0)
    pick(page, "Rank", "0")
    expect(note(page, "steps")).to_contain_text("All 12 steps")


def test_deleting_a_run_never_shows_another_in_its_place(board, board_tab, choose):
    folder = board.logs / "many runs"
    for steps in (11, 12):
        run_once(folder, steps)
    page = choose("many runs")
    choices = page.get_by_role("combobox", name="Run")
    expect(choices.locator("option")).to_have_count(4)
    choices.select_option(index=3)
    pick(page, "Rank", "1")  # which the other runs do not have
    expect(page.locator(".masthead .note")).to_contain_text("rank 1 of 2")
    choices.select_option(index=2)
    expect(note(page, "steps")).to_contain_text("All 11 steps")
    board_tab.reload()
    expect(note(page, "steps")).to_contain_text("All 11 steps")
    for record in folder.glob("loopprof/*simulated.record"):
        record.unlink()
    expect(choices.locator("option:checked")).to_contain_text("1: ")
    assert "started=" in board_tab.url and "All 11 steps" in note(page, "steps").inner_text()
    min(folder.glob("loopprof/*.record")).unlink()
    expect(page.locator(".notices")).to_contain_text("does not have the chosen run any more")
    expect(page.locator("article:visible")).to_have_count(0)
    pick(page, "Run", "")
    expect(note(page, "steps")).to_contain_text("All 12 steps")


def test_a_deleted_folder_is_a_notice(board, choose):
    page = choose("deleted")
    shutil.rmtree(board.logs / "deleted")
    expect(page.locator(".notices")).to_contain_text(re.compile("does not exist|no run folder|no run record"))
    expect(page.locator("article:visible")).to_have_count(0)
    expect(page.get_by_role("combobox", name="Folder")).to_have_value("deleted")


def test_a_replaced_folder_is_all_new(board, choose):
    def replace(marker):
        with Profiler(cyclic_schedule(warmup=1, active=2), folder=marker, **UNSEEN) as profiler:
            for _ in profiler.iterate(range(5)):
                with profiler.marker(marker):
                    time.sleep(0.01)
        shutil.rmtree(board.logs / "replaced")
        os.rename(marker, board.logs / "replaced")

    replace("old")
    page = choose("replaced")
    press(page, "flame", "Steps 1")
    expect(frame(page, "old")).to_be_attached()
    replace("new")
    expect(frame(page, "old")).not_to_be_attached()
    press(page, "flame", "Steps 1")
    expect(frame(page, "new")).to_be_attached()
    page.locator("#timeline .plot").press("ArrowDown")
    page.locator("#timeline .plot").press("ArrowDown")
    expect(page.get_by_role("tooltip")).not_to_contain_text("old")


@pytest.mark.parametrize(
    ("traces", "logs"), [("run/own", "run"), ("run_traces", "."), ("/elsewhere/traces", "run")]
)
def test_the_closing_command_names_a_folder_that_holds_the_run_and_is_never_the_root(traces, logs):
    words = shlex.split(closing_words({}, Analysis(empty_report([])), 1, "run", traces, 1))
    assert Path(words[-1]).absolute() == Path(logs).absolute()


def test_from_an_empty_log_folder_to_a_stopped_tensorboard(chromium, capsys):
    (logs := Path("logs").absolute()).mkdir()
    with ExitStack() as running:
        server = running.enter_context(tensorboard(logs))
        tab = browser.new_tab(chromium, server.url)
        tab.goto(server.url)
        page = our_frame(tab)
        expect(page.locator(".notices")).to_contain_text("This page waits for one. Links to folders")

        schedule = cyclic_schedule(warmup=1, active=2)
        run_once("logs/run", 9, schedule=schedule, torch_prof_folder="logs/traces", **UNSEEN)
        [record] = write_run(Path("another"), steps=7).glob("loopprof/*.record")
        record.rename(record.with_name("rank00000-2020.record"))  # so that it is the older one
        Path("another").rename(logs / "another")
        assert shlex.split(capsys.readouterr().err.splitlines()[-1])[-2:] == ["--logdir", str(logs)]
        expect(note(page, "steps")).to_contain_text("All 9 steps")
        expect(page.get_by_role("button", name="Download trace")).to_be_visible()
        expect(page.get_by_role("option", name="another")).to_be_attached()

        running.close()
        expect(page.locator("#state")).to_contain_text("TensorBoard does not answer")
        pick(page, "Folder", "another")
        expect(page.locator(".notices")).to_contain_text("TensorBoard does not answer")
        expect(page.locator("article:visible")).to_have_count(0)
        tab.context.close()
