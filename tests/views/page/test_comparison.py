"""The page of a comparison."""

from pathlib import Path

from benchmarks.simulated import write_run
from composer_loopprof import compare
from tests.analysis.support import add
from tests.support import browser

LINES_OF_EACH = """cells => cells.map(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return range.getClientRects().length;
})"""


def test_a_narrow_page_has_whole_numbers_and_no_markup(chromium):
    write_run("a", steps=60, plant=add("data", 0.0307))
    write_run("b", steps=60, plant=add("Callback1", 3, [20, 40]))
    Path("page.html").write_text(compare("a", "b", fail_above=5).to_html(), encoding="utf-8")
    tab = browser.new_tab(chromium, "file://", viewport={"width": 700, "height": 900})
    tab.goto(Path("page.html").absolute().as_uri())
    text = tab.inner_text("body")
    assert (
        "Gone: Steps wait for data." in text and "→" in text and tab.inner_text("code") == "loopprof report"
    )
    assert not [raw for raw in ("`", "->", "input_bound") if raw in text]
    assert max(tab.eval_on_selector_all("td", LINES_OF_EACH)) == 1
    assert tab.eval_on_selector_all(
        "html, .table, td", "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    )
    tab.context.close()
