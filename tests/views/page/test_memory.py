"""The page's chart of memory through a step."""

from playwright.sync_api import expect

from composer_loopprof.summary import Summary, analyse
from tests.memory.test_jobs import train


def test_the_chart_shows_the_parts_of_the_peak_and_the_limit(show):
    train("run", 2000)
    section = show(Summary(analyse("run", None, None, gpu_memory=40 * 10**6))).locator("#memory")
    expect(section.locator(".legend li").first).to_have_text("activations17.6 MB")
    expect(section.locator("tbody tr").first).to_contain_text("aten::exp")
    chart = section.get_by_role("img", name="25.2 MB of the given 40 MB")
    chart.locator(".u-over").hover()
    expect(section.page.locator(".tooltip")).to_contain_text("optimizer state2.4 MB")
