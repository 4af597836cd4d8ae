"""A real notebook, whose outputs are then shown in a browser with no network."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import expect

from ..support import browser, processes

TRAIN = """import time, torch
from composer_loopprof import Profiler, compare

for pause in (0.02, 0.002):
    with Profiler(folder="run", trace_streams=[], quiet=True) as profiler:
        for batch in profiler.iterate(torch.ones(20, 4), stream='my "<stream>"'):
            time.sleep(pause)
profiler.summary()"""


def test_a_summary_and_a_comparison_display_as_pages(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [nbformat.v4.new_code_cell(source) for source in (TRAIN, "compare('run')")]
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=cells), startup_timeout=300).execute()
    outputs = [cell.outputs[-1].data for cell in notebook.cells]
    assert "20 steps" in outputs[0]["text/plain"]
    Path("cells.html").write_text("".join(output["text/html"] for output in outputs), encoding="utf-8")
    with browser.page(tmp_path.as_uri()) as tab:
        tab.goto((tmp_path / "cells.html").as_uri())
        summary, comparison = (tab.frame_locator("iframe").nth(index) for index in (0, 1))
        expect(summary.locator("table").first).to_be_visible(timeout=60_000)
        expect(summary.locator("pre.without-scripts")).to_be_hidden()
        expect(summary.locator("body")).to_contain_text('my "<stream>"')
        expect(comparison.locator("body")).to_contain_text('my "<stream>": ')
        a, b = (comparison.locator(f"#{side}").bounding_box() for side in "ab")
        assert a["y"] == b["y"] and a["x"] + a["width"] <= b["x"]
        # The text is for a notebook that is not trusted, which removes frames and styles.
        expect(tab.locator("pre").first).to_be_hidden()
        tab.evaluate("document.querySelectorAll('iframe, style').forEach((node) => node.remove())")
        expect(tab.locator("pre").first).to_be_visible()
        expect(tab.locator("pre").first).to_contain_text("20 steps")
        assert (tab.errors, tab.blocked) == ([], [])
