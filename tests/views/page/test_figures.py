"""Every figure that the page shows is the JSON report's."""

import re

import pytest
from pytest import approx

from benchmarks.simulated import write_run
from composer_loopprof import load

from .reading import choose_stream, seconds

PUBLIC_TRACES = [
    *("a100_ddp_nccl_ns", "a100_pageable_copies", "dlrm_8_ranks", "mi250_rocm_tiny"),
    *("nccl_pair.rank0", "nccl_pair.rank1", "v100_harmless_syncs", "v100_healthy_ddp"),
    *("resnet50_workers0", "resnet50_workers4", "compile_triton", "h100_bert_small", "h100_qwen"),
    *("h100_timesformer", "mi300_resnet_act_checkpoint", "vllm_graph"),
]
# A table's column, and the report's key. A column that is not here fails the test.
KEYS = {
    **{"Total": "total_s", "Mean": "mean_s", "Median": "p50_s", "p95": "p95_s", "p99": "p99_s"},
    **{"Max": "max_s", "At step": "max_step", "Calls": "count", "Share": "share", "On host": "host_s"},
    **{"Self time": "self_s", "Time": "seconds", "Waiting": "waiting_s", "Work": "flops"},
    **{"Forward": "forward_s", "Backward": "backward_s", "Transfer": "transfer_s", "Wait": "wait_s"},
    **{"Last rank": "last_rank", "Phase": "phase", "Event": "event", "Process": "process", "Type": "type"},
    **{"Rate": "flops_per_s", "Inputs": "shapes"},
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
LEGEND = """(all) => Object.fromEntries(
    all.map((one) => [one.dataset.key, [...one.children].slice(1).map((part) => part.textContent)])
)"""


def agrees(text, value):
    """Whether the page's text is the report's value, to the digits that it shows."""
    if value is None or isinstance(value, str):
        return text == ("–" if value is None else value)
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


def paced(row, stream):
    """A row's figures on the clock that the page goes by."""
    is_on_device = "device" in stream.get("step", {})
    shown = {**row, **row.get("device", {}), "host_s": row["total_s"]} if is_on_device else row
    return {"share": row["total_s"] / stream["wall_s"], **shown}


def check_tables(tab, stream, compiles):
    tables = tab.locator("#tables").evaluate(TABLES)

    def table(title, rows, total=None):
        if rows or title in tables:
            check_table(tables.pop(title), rows, total)

    def with_means(rows):
        return [{**row, "mean_s": row["self_s"] / row["count"]} for row in rows]

    def line(row):
        return {**row, "name": f"{row['file'].rpartition('/')[2]}:{row['line']} in {row['function']}"}

    class Anything:  # the report has no total of the operators
        def __eq__(self, _):
            return True

    table(
        "Kernels",
        with_means(stream["kernels"]),
        stream["gpu"] and approx(stream["gpu"]["kernel_s"], rel=0.006),
    )
    table("Operators", with_means(stream["operators"]), Anything())
    table("FLOP rates", stream.get("flop_count", {}).get("rates", []))
    table("Lines", [line(row) for row in stream.get("hot_lines") or ()])
    modules = [
        {**row, "total_s": row["forward_s"] + row["backward_s"]} for row in stream.get("modules") or ()
    ]
    table(
        "Modules", [{**row, "share": row["total_s"] / max(m["total_s"] for m in modules)} for row in modules]
    )
    table("Compiles", [{**row, "name": row["reason"], "max_step": row["step"]} for row in compiles])
    if "phases" in stream:
        pauses = filter(None, [*stream["markers"], stream["garbage_collection"]])
        table("Phases", [{**paced(row, stream), "name": name} for name, row in stream["phases"].items()])
        table("Callbacks", [paced(row, stream) for row in stream["callbacks"]])
        table("Markers", [paced(row, stream) for row in pauses])
        gaps = [
            {**paced(row, stream), "name": f"From {row['name'][6:]} to the next event"}
            for row in stream["between_events"]
        ]
        other = stream["phases"]["other"]["total_s"]
        if gaps:
            table("Other", gaps, approx(other, rel=0.006))
        else:
            assert agrees(tables.pop("Other")[1][1], other)
    assert tables == {}


def check_gpu(tab, gpu):
    whole_s, exposed_s = gpu["busy_s"] + gpu["copy_s"] + gpu["idle_s"], gpu["exposed_communication_s"]
    figures = {
        "busy": gpu["busy_s"] / whole_s,
        "idle": gpu["idle_s"] / whole_s,
        "of copies": gpu["copy_s"],
        "of communication": gpu["communication_s"],
        "kernels": gpu["kernels"],
        "launched before the trace": gpu["carried_over_s"] or None,
    }
    parts = {
        "computing": gpu["busy_s"] - exposed_s,
        "only communicating": exposed_s,
        "copying": gpu["copy_s"],
    }
    parts |= {f"idle: {cause.replace('_', ' ')}": time for cause, time in gpu["idle_causes"].items()}
    check_bar(tab.locator("#gpu"), figures, {name: time for name, time in parts.items() if time > 0}, whole_s)


def check_timings(tab, name, stream):
    step, rates = paced(stream["step"], stream), stream.get("throughput") or {}
    figures = {
        "steps": stream["steps"],
        "in all": stream["wall_s"],
        "median step": step["p50_s"],
        "p99": step["p99_s"],
        "samples/s": rates.get("samples_per_s"),
        "tokens/s": rates.get("tokens_per_s"),
        "padding": rates.get("padding_share") or None,
        "a step": rates.get("flops_per_step"),
        "a second": rates.get("flops_per_s"),
        "MFU": rates.get("mfu"),
    }
    block = tab.locator("#phases .stream").filter(has=tab.get_by_role("heading", name=name, exact=True))
    parts = {phase: paced(row, stream)["total_s"] for phase, row in stream["phases"].items()}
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
    if report.get("collectives"):
        check_table(tab.locator("#collectives").evaluate(TABLES)["Collectives"], report["collectives"])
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
            for key in ("total_s", "saving_s", "traced_steps_s", "start_and_end_s", "sampling_s", "timing_s")
            if cost[key] is not None
        ]
        assert len(texts) == len(times) and all(map(agrees, texts, times))
    for name, stream in (report["streams"] or {"trace": report["trace"]}).items():
        if len(report["streams"]) > 1:
            choose_stream(tab, name)
        if stream["gpu"]:
            check_gpu(tab, stream["gpu"])
        if "phases" in stream:
            check_timings(tab, name, stream)
        check_tables(tab, stream, [row for row in report.get("compiles") or () if row["stream"] == name])


@pytest.mark.parametrize("name", ["trained", "coded", "on_a_gpu", "ranks", *PUBLIC_TRACES])
def test_each_figure_is_the_reports(show, request, name):
    def straggle(times):
        times["data"][2] += 0.03

    if name in PUBLIC_TRACES:
        [source] = request.getfixturevalue("gpu_traces").rglob(name if "ranks" in name else f"{name}.*gz")
    else:
        source = write_run(name, 4, 100, straggle) if name == "ranks" else request.getfixturevalue(name)
    summary = load(source)
    check_page(show(summary), summary.to_dict())


def test_those_runs_have_a_model_compiles_and_rates(coded):
    report = load(coded).to_dict()
    stream = report["streams"]["train"]
    assert report["compiles"] and stream["hot_lines"] and stream["modules"] and stream["flop_count"]["rates"]
    assert all(stream["throughput"][key] for key in ("tokens_per_s", "flops_per_step", "mfu"))
