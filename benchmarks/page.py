"""The page of a million simulated steps against that of 20,000, the most that it shows one by one."""

import tempfile
import time
from functools import partial
from pathlib import Path

from composer_loopprof import load
from composer_loopprof.store import frames
from composer_loopprof.store.schema import Chunk
from composer_loopprof.tensorboard_plugin.log_folder import LogFolder
from tests.support import browser
from tests.views.page.reading import painted

from .measure import Estimate, interleaved, show
from .simulated import write_run

SHORT, LONG = 20_000, 1_000_000
# A group of the long run holds 50 steps, so its mean would be 2 ms higher, and lost in the noise.
SPIKE_S, SPIKE_AT = 0.1, 0.654321

# Milliseconds from a click to the redrawn chart, over five zooms in and five out.
_ZOOM = """async () => {
    const began = performance.now();
    for (const name of [...Array(5).fill("Zoom in"), ...Array(5).fill("Zoom out")]) {
        document.querySelector(`#steps [aria-label="${name}"]`).click();
        await new Promise(requestAnimationFrame);
    }
    return (performance.now() - began) / 10;
}"""


def write_page(folder, steps):
    """The file, and the seconds that it took to read the record and then to make the page."""

    def plant(times):
        times["checkpoint"][0, round(SPIKE_AT * steps)] += SPIKE_S

    run = write_run(Path(folder, str(steps)), steps=steps, plant=plant, steps_per_epoch=steps // 20)
    began = time.perf_counter()
    summary = load(run)
    loaded = time.perf_counter()
    html = summary.to_html()
    (file := run / "page.html").write_text(html, encoding="utf-8")
    return file, loaded - began, time.perf_counter() - loaded


def tab_seconds(run):
    """How long the tab takes to make a run's page at first, and again when its record has grown."""
    logs, (record,) = LogFolder(str(run)), run.rglob("*.record")
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        logs.page(".", "", None)
        seconds.append(time.perf_counter() - began)
        frames.append(record, Chunk(warnings=["news"]))
    return seconds


def opening_ms(tab, file):
    tab.goto("about:blank")
    tab.goto(file.as_uri())
    tab.wait_for_function("document.querySelector('#steps .plot[aria-label]')")
    return tab.evaluate("new Promise((done) => requestAnimationFrame(() => done(performance.now())))")


def zooming_ms(tab, file):
    opening_ms(tab, file)
    return tab.evaluate(_ZOOM)


def main():
    with tempfile.TemporaryDirectory() as folder, browser.page("file://") as tab:
        files = {SHORT: write_page(folder, SHORT)[0]}
        files[LONG], reading, making = write_page(folder, LONG)
        measures = {"size": {steps: file.stat().st_size / 1000 for steps, file in files.items()}}
        for name, measure in (("time to open", opening_ms), ("time to zoom", zooming_ms)):
            measures[name] = interleaved({n: partial(measure, tab, file) for n, file in files.items()}, 5)
        opening_ms(tab, files[LONG])
        step = f"step {round(SPIKE_AT * LONG):,}"
        is_named = step in tab.locator("#steps .note").first.inner_text()
        is_drawn = painted(tab, "steps", "checkpoint") > 0
        errors = tab.errors + tab.blocked
        refresh = Estimate.of([again / first for first, again in map(tab_seconds, [files[LONG].parent] * 5)])

    rows = []
    for name, of in measures.items():
        unit, ratio = "kB" if name == "size" else "ms", of[LONG] / of[SHORT]
        result = f"{ratio:.2f}x ({of[LONG]:.0f} {unit} against {of[SHORT]:.0f} {unit})"
        rows.append((f"{name}, {LONG:,} steps against {SHORT:,}", result, "at most 2x", ratio <= 2))
    result = f"{making / reading:.2f}x ({making:.2f} s against {reading:.2f} s)"
    rows.append(
        ("making the page, against reading the record", result, "at most 0.5x", making <= reading / 2)
    )
    rows.append(("the tab's refresh, against its first reading", f"{refresh:.2f|x}", "", None))
    spike = f"one step {SPIKE_S * 1000:.0f} ms longer, at full view"
    rows.append((spike, f"drawn: {is_drawn}, named: {is_named}", "both", is_drawn and is_named))
    rows.append(("console errors and outside requests", len(errors), "0", not errors))
    show(rows)


if __name__ == "__main__":
    main()
