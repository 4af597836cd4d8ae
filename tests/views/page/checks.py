"""Holding a page against its JSON report: every figure, and where each finding's links lead."""

import re

from pytest import approx

from .reading import choose_stream, seconds

# A table's column, and the report's key. A column that is not here fails the test.
KEYS = {
    **{"Total": "total_s", "Mean": "mean_s", "Median": "p50_s", "p95": "p95_s", "p99": "p99_s"},
    **{"Max": "max_s", "At step": "max_step", "Calls": "count", "Share": "share", "On host": "host_s"},
    **{"Self time": "self_s", "Time": "seconds", "Waiting": "waiting_s", "Work": "flops"},
    **{"Forward": "forward_s", "Backward": "backward_s", "Transfer": "transfer_s", "Wait": "wait_s"},
    **{"Last rank": "last_rank", "Phase": "phase", "Event": "event", "Process": "process", "Type": "type"},
    **{"Rate": "flops_per_s", "Inputs": "shapes", "Operator": "operator", "Mostly in": "module"},
    **{"Limit": "limit", "Reached": "nearness", "In traces": "seconds"},
    **{"A step": "a_step_s", "Samples": "samples"},
}
# Unfolds each of a section's tables in turn, and gives their cells by the table's title.
TABLES = """(section) => {
    const found = {};
    const tabs = [...section.querySelectorAll(".segments button")];
    for (const tab of tabs.length ? tabs : [null]) {
        tab?.click();
        section.querySelector(".more")?.click();
        const folded = () => section.querySelector('.branch [aria-expanded="false"]');
        while (folded()) folded().click();
        const table = section.querySelector("table");
        const shown = (cell) => (cell.matches(".name") ? cell.firstChild : cell).textContent;
        const text = (cell) => (cell.matches(".branch") ? cell.title : shown(cell));
        if (table) found[table.ariaLabel] = [...table.rows].map((row) => [...row.cells].map(text));
    }
    return found;
}"""
FIGURES = "(all) => Object.fromEntries(all.map((one) => [one.dataset.key, one.firstChild.textContent]))"
CELLS = "(all) => all.map((one) => [...one.children].map((cell) => cell.textContent))"
# Clicks each link of each finding, and tells what the reader then sees.
FOLLOW = """async () => {
    const findings = () => [...document.querySelectorAll("#findings li")];
    const linksIn = (finding) => [...finding.querySelectorAll(".leads button")];
    const links = findings().flatMap((one, at) =>
        linksIn(one).map((link) => [at, one.dataset.key, link.innerText]));
    const isOnItsWay = () =>
        document.activeElement === document.body ||
        document.querySelector("#timeline .empty")?.checkVisibility();
    const found = findings().map(() => ({}));
    // Another rank has findings of its own, so the links that go there come last.
    for (const [at, key, label] of d3.sort(links, ([, , label]) => label.includes(" on rank "))) {
        document.activeElement.blur();
        const alike = [findings()[at], ...findings()].filter((one) => one?.dataset.key === key);
        alike.flatMap(linksIn).find((one) => one.innerText === label).click();
        for (let turn = 0; turn < 1000 && isOnItsWay(); turn++) await new Promise((go) => setTimeout(go, 10));
        const place = document.querySelector(".singled") ?? document.activeElement;
        const { top, bottom } = place.getBoundingClientRect();
        found[at][label] = {
            text: place.innerText,
            isInView: place !== document.body && top < innerHeight && bottom > 0,
            facts: document.querySelector(".masthead .note").innerText,
            zoom: document.querySelector("#timeline .plot").ariaLabel,
        };
    }
    return found;
}"""
_FIGURE = re.compile(r"\d[\d,.]* (?:us|ms|s|min|[kMG]B)\b|\d[\d,]+(?= times| of group)")
LEGEND = """(all) => Object.fromEntries(
    all.map((one) => [one.dataset.key, [...one.children].slice(1).map((part) => part.textContent)])
)"""


def agrees(text, value):
    """Whether the page's text is the report's value, to the digits that it shows."""
    if value is None or isinstance(value, str):
        return text == ("–" if value is None else value)
    if "±" in text:
        return text == f"{value:,} ±{int(100 / value**0.5 + 0.5)}%"
    if text.startswith("≈"):
        return seconds(text[2:]) == approx(value, rel=0.051)
    if text.endswith("%"):
        return float(text.strip("<%")) / 100 == approx(value, abs=0.0011 if "<" in text else 0.00051)
    if "FLOP" in text:
        number, unit = text.removesuffix("/s").split()
        return float(number) * 1000 ** " kMGTPE".index(unit[:-4] or " ") == approx(value, rel=0.006)
    if text in ("not triggered", "–"):
        return value == 0
    if " " in text:
        return seconds(text) == approx(value, rel=0.006, abs=1e-12)
    return float(text.replace(",", "")) == (value if isinstance(value, int) else approx(value, rel=0.006))


def check(shown, expected):
    expected = {name: value for name, value in expected.items() if value is not None}
    assert shown.keys() == expected.keys()
    assert [
        (name, text, expected[name]) for name, text in shown.items() if not agrees(text, expected[name])
    ] == []


def check_bar(place, figures, parts, whole_s):
    check(place.locator(".figure").evaluate_all(FIGURES), figures)
    legend = place.locator(".legend li").evaluate_all(LEGEND)
    check({name: time for name, (_, time) in legend.items()}, parts)
    check({name: share for name, (share, _) in legend.items()}, {k: v / whole_s for k, v in parts.items()})


def check_table(cells, rows, total=None):
    """The page has each of the report's rows. Further ones make the table add up to `total`."""
    header, *lines = cells
    keys = ["name", *(KEYS[title] for title in header[1:])]
    for row in rows:
        alike = [line for line in lines if all(map(agrees, line, (row[key] for key in keys)))]
        assert alike, (header, row, lines)
        lines.remove(alike[0])
    if total is None or not lines:
        assert lines == []
        return
    key = "self_s" if "self_s" in keys else "total_s"
    *rest, last = (line[keys.index(key)] for line in lines)
    together = sum(row[key] for row in rows) + sum(map(seconds, rest))
    assert seconds(last) == approx(together, rel=0.01) and together == total


def on_main_clock(row, stream):
    """A row's figures on the clock that the page goes by."""
    is_on_device = "device" in stream.get("step", {})
    shown = {**row, **row.get("device", {}), "host_s": row["total_s"]} if is_on_device else row
    return {"share": row["total_s"] / stream["wall_s"], **shown}


def check_tables(tab, stream, compiles, collectives):
    tables = tab.locator("#tables").evaluate(TABLES)

    def table(title, rows, total=None):
        if rows or title in tables:
            check_table(tables.pop(title), rows, total)

    def with_means(rows):
        return [{**row, "mean_s": row["self_s"] / row["count"]} for row in rows]

    def line(row):
        name = f"{row['file'].rpartition('/')[2]}:{row['line']} in {row['function']}"
        return {**row, "name": name, "a_step_s": row["seconds"] / stream["steps"]}

    class Anything:  # the report has no total of the operators
        def __eq__(self, _):
            return True

    table(
        "Kernels",
        with_means(
            {**row, "name": " · ".join(filter(None, (row["operator"], row["short_name"])))}
            for row in stream["kernels"]
        ),
        stream["gpu"] and approx(stream["gpu"]["kernel_s"], rel=0.006),
    )
    table("Operators", with_means(stream["operators"]), Anything())
    table("FLOP rates", stream.get("flop_count", {}).get("rates", []))
    table("Roofline", stream.get("roofline", {}).get("operators", []))
    table("Module roofline", stream.get("roofline", {}).get("modules", []))
    table("Lines", [line(row) for row in stream.get("hot_lines") or ()])
    modules = [
        {**row, "total_s": row["forward_s"] + row["backward_s"]} for row in stream.get("modules") or ()
    ]
    table(
        "Modules", [{**row, "share": row["total_s"] / max(m["total_s"] for m in modules)} for row in modules]
    )
    table("Compiles", [{**row, "name": row["reason"], "max_step": row["step"]} for row in compiles])
    table("Collectives", collectives)
    if "phases" in stream:
        pauses = filter(None, [*stream["markers"], stream["garbage_collection"]])
        table(
            "Phases", [{**on_main_clock(row, stream), "name": name} for name, row in stream["phases"].items()]
        )
        table("Callbacks", [on_main_clock(row, stream) for row in stream["callbacks"]])
        table("Markers", [on_main_clock(row, stream) for row in pauses])
        gaps = [
            {**on_main_clock(row, stream), "name": f"From {row['name'][6:]} to the next event"}
            for row in stream["between_events"]
        ]
        other = stream["phases"]["other"]["total_s"]
        if gaps:
            table("Other", gaps, approx(other, rel=0.006))
        else:
            assert agrees(tables.pop("Other")[1][1], other)
    assert tables == {}


def check_gpu(tab, stream):
    gpu, steps = stream["gpu"], stream.get("traced_steps") or stream["steps"] or 1
    limit = tab.locator("#limit")
    figures = limit.locator(".figure[data-key]").evaluate_all(FIGURES)
    legend = limit.locator(".legend li").evaluate_all(LEGEND)
    assert sum(float(share.strip("<%")) for share, _ in legend.values()) == approx(100, abs=0.6)
    if "step_s" in stream:
        # Kernels that a traced step has more of than a usual one can only make it longer.
        assert sum(seconds(time) for _, time in legend.values()) >= 0.99 * stream["step_s"]
    else:
        assert agrees(figures["kernels launched"], gpu["kernels"] / steps)
        idle = {key: time for key, (_, time) in legend.items() if key in gpu["idle_causes"]}
        check(idle, {key: gpu["idle_causes"][key] / steps for key in idle})
        if not gpu["carried_over_s"]:
            assert seconds(figures["working"]) == approx((gpu["busy_s"] + gpu["copy_s"]) / steps, rel=0.02)
    listed = tab.locator("#roofline li[data-key]").evaluate_all(CELLS)
    for (_, name, share, _, reached), row in zip(listed, stream["roofline"]["operators"][:10], strict=True):
        assert name == row["name"] and agrees(share, row["share"])
        assert agrees(reached.removesuffix(f" of {row['limit']}"), row["nearness"] or "not known")
    dots = tab.locator("#roofline .dot").evaluate_all("(all) => all.map((one) => one.dataset.key)")
    assert dots == [row["name"] for row in stream["roofline"]["operators"][:10] if row["flops_per_s"]]
    classes = {name: time for name, time in gpu["kernel_classes"].items() if time > 0}
    check_bar(tab.locator("#classes"), {}, classes, gpu["kernel_s"])


def check_timings(tab, name, stream):
    step, rates = on_main_clock(stream["step"], stream), stream.get("throughput") or {}
    figures = {
        "steps": stream["steps"],
        "in all": stream["wall_s"],
        "step time": stream["step_s"],
        "median step": step["p50_s"],
        "p99": step["p99_s"],
        "samples/s": rates.get("samples_per_s"),
        "tokens/s": rates.get("tokens_per_s"),
        "generated tokens/s": rates.get("generated_tokens_per_s"),
        "padding": rates.get("padding_share") or None,
        "a step": rates.get("flops_per_step"),
        "a second": rates.get("flops_per_s"),
        "MFU": rates.get("mfu"),
    }
    block = tab.locator("#phases .stream").filter(has=tab.get_by_role("heading", name=name, exact=True))
    parts = {phase: on_main_clock(row, stream)["total_s"] for phase, row in stream["phases"].items()}
    check_bar(block, figures, parts, sum(parts.values()))
    slowest = [row["device_s"] or row["seconds"] for row in stream["slowest_steps"]]
    listed = tab.locator('#timeline [data-key="Slowest steps"] b').all_inner_texts()
    assert len(listed) == len(slowest) and all(map(agrees, listed, slowest))
    assert agrees(tab.locator("#steps header .note").inner_text().split(" · ")[1].split(", ")[1], slowest[0])


def check_page(tab, report):
    state = tab.locator("#state > b").all_inner_texts()
    assert state == ([report["state"].capitalize()] if report.get("state") else [])
    for item, finding in zip(tab.locator("#findings li").all(), report["findings"], strict=True):
        assert item.locator(".evidence").text_content() == finding["evidence"]
        assert item.locator(".advice > span").text_content() == finding["advice"]
        assert not finding["seconds"] or agrees(item.locator(".stake b").inner_text(), finding["seconds"])
        if finding["expected_step_s"] is not None:
            assert agrees(
                item.locator(".expected").inner_text().partition(" a step")[0], finding["expected_step_s"]
            )
    assert tab.locator("#not-checked li").all_text_contents() == report.get("not_checked", [])
    if life := report.get("lifetime"):
        names = {"start_up": "start-up", "compile": "compiling", "repeated": "repeated steps"}
        names["checkpoint"] = "checkpoints"
        parts = {names.get(name, name): time for name, time in life["parts"].items() if time > 0}
        check_bar(
            tab.locator("#lifetime"),
            {"in all": life["wall_s"], "goodput": life["goodput"]},
            parts,
            life["wall_s"],
        )
    if cost := report.get("overhead"):
        texts = re.findall(r"[\d.,]+ (?:ns|µs|ms|s|min)\b", tab.locator("footer p").first.inner_text())
        times = [
            cost[key]
            for key in (
                *("total_s", "saving_s", "traced_steps_s", "after_tracing_s"),
                *("start_and_end_s", "sampling_s", "timing_s"),
            )
            if cost[key] is not None
        ]
        assert len(texts) == len(times) and all(map(agrees, texts, times))
    for name, stream in ({"trace": report["trace"]} if "trace" in report else report["streams"]).items():
        if len(report["streams"]) > 1:
            choose_stream(tab, name)
        if stream["gpu"]:
            check_gpu(tab, stream)
        if "phases" in stream:
            check_timings(tab, name, stream)
        compiles = [row for row in report.get("compiles") or () if row["stream"] == name]
        check_tables(tab, stream, compiles, report.get("collectives") or [])


def follow_leads(tab, report):
    """Each link leads to something in view, on the rank that it names. Gives what they show, by kind."""
    followed = tab.evaluate(FOLLOW)
    for finding, leads in zip(report["findings"], followed, strict=True):
        assert leads, finding
        for label, seen in leads.items():
            assert seen["isInView"], label
            if rank := re.search(r"on (rank \d+)$", label):
                assert f"{rank[1]} of" in seen["facts"]
            if label.startswith("the longest"):
                part, whole = map(seconds, seen["zoom"].split(" of "))
                length = seconds(re.search(r"^for (\d\S* \S+)", seen["text"], re.MULTILINE)[1])
                assert part == approx(min(3 * length, whole), rel=0.02, abs=1e-6)
            if label.startswith("the line"):
                assert f":{finding['where']['line']} in {finding['where']['function']}" in seen["text"]
    return {
        finding["kind"]: leads
        for finding, leads in zip(report["findings"][::-1], followed[::-1], strict=True)
    }


def has_its_figure(finding, leads):
    """Whether the first link shows one of the figures in the finding's evidence."""
    shown = next(iter(leads.values()))["text"].replace("µs", "us")
    return any(
        re.search(rf"(?<![\d.]){re.escape(one)}", shown) for one in _FIGURE.findall(finding["evidence"])
    )
