import shutil
from functools import cache
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.summary import Summary
from tests.conftest import Clock
from tests.support import browser
from tests.support.processes import tensorboard, wait_for

from . import runs
from .reading import our_frame

expect.set_options(timeout=30_000)

# The tab asks for news every two seconds, and the tests would spend most of their time waiting for that.
_QUICK_POLLS = """{
    const real = setTimeout;
    window.setTimeout = (call, ms, ...rest) => real(call, call.name === "poll" ? ms / 4 : ms, ...rest);
}"""


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """A run folder that no test changes."""
    folder = tmp_path_factory.mktemp("page") / "trained"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("composer_loopprof.record.clock.now", clock := Clock())
        patch.setenv("RUN_NAME", runs.RUN)
        runs.train(folder, clock)
    return folder


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "logs/copied")


@pytest.fixture
def html_of(loopprof):
    def report(folder, *options):
        status, html, _ = loopprof("report", folder, "--format=html", *options)
        assert status == 0
        return html

    return report


@pytest.fixture(scope="package")
def coded(tmp_path_factory):
    """A run folder with slow lines, loader workers and a model, which no test changes."""
    folder = tmp_path_factory.mktemp("page") / "coded"
    runs.train_with_slow_code(folder)
    return folder


@pytest.fixture(scope="package")
def on_a_gpu(tmp_path_factory):
    """A run folder from the simulated GPU, which no test changes."""
    folder = tmp_path_factory.mktemp("page") / "gpu"
    with pytest.MonkeyPatch.context() as patch:
        runs.train_on_a_gpu(folder, patch)
    return folder


@pytest.fixture(scope="package")
def chromium():
    with browser.launched() as program:
        yield program


@pytest.fixture(scope="package")
def file_tab(chromium):
    return browser.new_tab(chromium, "file://", viewport={"width": 1200, "height": 900})


@pytest.fixture(scope="package")
def unchanging():
    """Gives the report and the page of a folder that no test changes. Each is made once."""

    @cache
    def read(path):
        summary = load(path)
        return summary.to_dict(), summary.to_html()

    return read


@pytest.fixture
def show(file_tab, unchanging):
    """Opens a run, a trace or a summary as one file, and gives the tab its `report`.

    Afterwards, checks that the page asked for nothing.
    """

    def open_report(source, tab=file_tab):
        if isinstance(source, Path) and not source.absolute().is_relative_to(Path.cwd()):
            report, html = unchanging(source)
        else:
            summary = source if isinstance(source, Summary) else load(source)
            report, html = summary.to_dict(), summary.to_html()
        (file := Path("report.html").absolute()).write_text(html, encoding="utf-8")
        tab.report = report
        tab.goto("about:blank")
        tab.goto(file.as_uri())
        expect(tab.locator("h1")).not_to_be_empty()
        return tab

    requests = []
    file_tab.on("request", note := lambda request: requests.append(request.url))
    yield open_report
    file_tab.remove_listener("request", note)
    errors, file_tab.errors[:] = file_tab.errors[:], []
    assert errors == []
    assert {url.partition("#")[0] for url in requests if not url.startswith("blob:")} <= {
        Path("report.html").absolute().as_uri()
    }


@pytest.fixture(scope="package")
def board(trained, tmp_path_factory):
    """A real TensorBoard. Its folders are there from the start, as a new one takes 5 s to be found."""
    logs = tmp_path_factory.mktemp("board") / "logs"
    shutil.copytree(trained, logs / "a/<b>trained")
    for seed in (0, 1):
        write_run(logs / "ranks" / str(seed), ranks=2, steps=20 + seed)
    for name in ("live", "hangs", "raises", "shrinks", "deleted", "replaced", "many runs"):
        write_run(logs / name, ranks=2, steps=7)
    with tensorboard(logs) as server:
        server.logs = logs
        yield server
        # While torch's own tab loads a trace, TensorBoard may not manage to exit.
        wait_for(lambda: not server.get("data/plugin/pytorch_profiler/runs")["loading"])


@pytest.fixture(scope="package")
def board_tab(chromium, board):
    tab = browser.new_tab(chromium, board.url, viewport={"width": 1280, "height": 900})
    tab.add_init_script(_QUICK_POLLS)
    tab.goto(f"{board.url}/#loopprof")
    return tab


@pytest.fixture
def choose(board_tab):
    """Chooses a folder in the tab, and gives the tab's frame."""

    def choose_folder(name):
        page = our_frame(board_tab)
        page.get_by_role("combobox", name="Folder").select_option(name)
        expect(page.locator(".masthead .note")).to_contain_text(f"{name} · ")
        return page

    yield choose_folder
    errors, board_tab.errors[:] = board_tab.errors[:], []
    # A folder can go between two requests, and Chromium logs each such answer.
    assert ([error for error in errors if "404" not in error], board_tab.blocked) == ([], [])
