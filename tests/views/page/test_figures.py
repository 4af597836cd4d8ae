"""Every figure that the page shows is the JSON report's, and every finding leads to its own."""

import ast
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

from benchmarks.simulated import CALLBACKS, COLLECTION, write_run
from composer_loopprof import Profiler, load
from composer_loopprof.analysis import findings
from composer_loopprof.store.schema import StartUp
from composer_loopprof.views.html.leads import WAYS
from tests.analysis.support import add, together
from tests.analysis.test_cpu import report_with
from tests.analysis.test_gpu_findings import run_with
from tests.analysis.test_idle_causes import findings_after, launch_bound
from tests.record import test_compiles
from tests.record.test_batches import report_of, text
from tests.record.test_compiles import branches, breaks_of
from tests.record.test_process_life import write_attempt

from .checks import check_page, follow_leads, has_its_figure
from .reading import column, frame, painted, press

PUBLIC_TRACES = [
    *("a100_ddp_nccl_ns", "a100_pageable_copies", "dlrm_8_ranks", "mi250_rocm_tiny"),
    *("nccl_pair.rank0", "nccl_pair.rank1", "v100_harmless_syncs", "v100_healthy_ddp"),
    *("resnet50_workers0", "resnet50_workers4", "compile_triton", "h100_bert_small", "h100_qwen"),
    *("h100_timesformer", "mi300_resnet_act_checkpoint", "vllm_graph"),
]


@pytest.mark.parametrize("name", ["trained", "coded", "on_a_gpu", "ranks", *PUBLIC_TRACES])
def test_each_figure_is_the_reports(show, request, name):
    def straggle(times):
        times["data"][2] += 0.03

    if name in PUBLIC_TRACES:
        [source] = request.getfixturevalue("gpu_traces").rglob(name if "ranks" in name else f"{name}.*gz")
    else:
        source = write_run(name, 4, 100, straggle) if name == "ranks" else request.getfixturevalue(name)
    tab = show(source)
    check_page(tab, tab.report)
    leads = follow_leads(tab, tab.report)
    for finding in tab.report["findings"] if name in PUBLIC_TRACES else ():
        assert finding["kind"] == "straggler" or has_its_figure(finding, leads[finding["kind"]]), finding
    if name == "ranks":
        late = load(source, rank=2).to_dict()["streams"]["train"]["phases"]["data"]
        assert f"{1000 * late['mean_s']:.3g} ms" in leads["straggler"]["phase data on rank 2"]["text"]


def test_each_kind_of_finding_has_a_lead():
    trees = (ast.parse(path.read_text()) for path in Path(findings.__file__).parent.rglob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    made = (call.args[0] for call in calls if ast.unparse(call.func).lower().endswith("finding"))
    assert {kind.value for kind in made if isinstance(kind, ast.Constant)} == {
        kind for kind in WAYS if WAYS[kind]
    }


def test_findings_on_a_cpu_lead_to_their_figures(show):
    plant = together(
        add("data", 0.04),
        add(CALLBACKS[1], 0.02),
        add("checkpoint", 1, slice(49, None, 50)),
        add("forward", 1.5, [70, 133, 181]),
        add("backward", 0.3, slice(15, None, 20)),
        add(COLLECTION, 0.3, slice(15, None, 20)),
        add("rss_gb", [step / 100 for step in range(200)]),
    )
    tab = show(write_run("run", steps=200, plant=plant))
    leads = follow_leads(tab, tab.report)
    kinds = {"input_bound", "slow_callback", "slow_checkpoint", "stalls", "gc_pauses", "memory_growth"}
    assert leads.keys() == kinds
    for finding in tab.report["findings"]:
        assert finding["kind"] not in ("input_bound", "slow_callback") or has_its_figure(
            finding, leads[finding["kind"]]
        )
    assert "resident: 2" in leads["memory_growth"]["the process memory over the steps"]["text"]
    assert {"step 70", "step 133", "step 181"} & leads["stalls"].keys()


@pytest.mark.parametrize("kind", ["slow_start", "lost_work"])
def test_time_outside_the_steps_leads_to_the_jobs_life(show, kind):
    if kind == "slow_start":
        write_attempt(0, range(40), StartUp(12, 30, 10), has_finished=True)
    else:
        write_attempt(write_attempt(0, range(80)) + 100, range(50, 100), has_finished=True)
    tab = show("run")
    [finding] = tab.report["findings"]
    assert has_its_figure(finding, follow_leads(tab, tab.report)[kind])


def test_padding_leads_to_its_share(show, clock):
    report_of(clock, text(2, 4))
    tab = show("run")
    [seen] = follow_leads(tab, tab.report)["padding"].values()
    assert "70% of the batches" in tab.report["findings"][0]["evidence"] and "70.0%" in seen["text"]


def first_lead(show, kind):
    """Gives the evidence of the run's finding of that kind, and the text that its first link shows."""
    tab = show("run")
    [finding] = (one for one in tab.report["findings"] if one["kind"] == kind)
    return finding["evidence"], next(iter(follow_leads(tab, tab.report)[kind].values()))["text"]


def test_a_slowdown_leads_to_its_first_and_last_level(show):
    write_run("run", steps=200, plant=add("forward", np.linspace(0, 0.04, 200)))
    evidence, shown = first_lead(show, "slowdown")
    first, last = re.search("from (.*) to (.*) a step", evidence).groups()
    assert f"At the start\t{first}" in shown and f"After 198 steps\t{last}" in shown


def test_pauses_that_grow_lead_to_the_longest(show, clock):
    with Profiler(folder="run", trace_streams=[]) as profiler:
        for epoch in range(8):
            for _ in profiler.iterate(range(10)):
                clock.advance(1)
            clock.advance(3 * epoch)
    tab = show("run")
    assert next(iter(follow_leads(tab, tab.report)["slowdown"])) == "its steps"
    press(tab, "findings", "its steps")
    assert column(tab, 2)[:2] == ["21 s", "18 s"] and "18 s" in tab.report["findings"][0]["evidence"]


def test_a_lack_of_cpu_leads_to_who_gets_it(show):
    report_with((25, 75), busy=400)
    evidence, shown = first_lead(show, "cpu_starved")
    assert "runs for 25% of the time and waits for a core for 75%" in evidence
    assert "The loop\t25.0%\t75.0%" in shown and "Other processes\t375.0%" in shown


def test_a_slow_evaluation_leads_to_its_time(show, clock):
    with Profiler(folder="run", trace_streams=[]) as profiler:
        for stream, step_s in [("eval", 7), ("train", 1)] * 2:
            for _ in profiler.iterate(range(10), stream=stream):
                clock.advance(step_s)
    evidence, shown = first_lead(show, "slow_eval")
    assert "2 times, for about 70 s each" in evidence and shown == "140 s in all"


def test_a_debug_mode_leads_to_the_idle_time_that_it_may_cause(show):
    run_with(launch_bound)
    findings_after(graph_nodes=9, tracemalloc=1)
    evidence, shown = first_lead(show, "debug_mode")
    assert f"idle for {shown.removesuffix(' idle')} a step" in evidence


def test_recompiles_lead_to_each_with_its_step_and_guard(show):
    torch._dynamo.reset()
    test_compiles.report_of(level=lambda step: step // 10)
    evidence, shown = first_lead(show, "recompiles")
    assert "at steps 10, 20, 30" in evidence
    levels_and_steps = re.findall(r"self.level == (\d)\s+\S+ m?s\s+(\d+)", shown)
    assert dict(levels_and_steps) == {"0": "10", "1": "20", "2": "30"}


def test_graph_breaks_lead_to_each_line(show):
    torch._dynamo.reset()
    [finding] = breaks_of(branches)
    tab = show("run")
    seen = follow_leads(tab, tab.report)["graph_breaks"]["each break"]
    assert f"test_compiles.py:{finding['where']['line']} in branches" in seen["text"]


@pytest.mark.parametrize(
    ("name", "inside", "kind", "limit"),
    [
        ("changes/attention_by_hand", "before", "unfused_attention", "Kernels"),
        ("changes/benchmark_with_new_shapes", "before", "autotuning", None),
        ("changes/experts_by_mask", "before", "host_sync", "Host"),
        ("casebook/no_workers", "run", "input_bound", "Data"),
        ("casebook/pageable_floats", "run", "slow_copies", "Copies"),
        ("memory/oom_kept_outputs", "run", "out_of_memory", "Memory"),
        ("memory/oom_batch", "snapshot.pickle", "out_of_memory", None),
    ],
)
def test_a_run_on_an_h100(show, h100_runs, name, inside, kind, limit):
    with tarfile.open(h100_runs / f"{name}.tar.xz") as archive:
        for member in archive:
            if member.isfile() and inside in Path(member.name).parts:
                Path(member.name).parent.mkdir(parents=True, exist_ok=True)
                Path(member.name).write_bytes(archive.extractfile(member).read())
    tab = show(Path(Path(name).name, inside))
    report = tab.report
    expect(tab.locator("#limit h2")).to_be_in_viewport()
    if limit:
        expect(tab.locator('#limit [data-is-limit="true"] h4')).to_have_text(limit)
    check_page(tab, report)
    leads = follow_leads(tab, report)
    assert report["findings"][0]["kind"] == kind
    for finding in report["findings"]:
        if finding["kind"] not in ("stalls", "autotuning"):  # their figures are differences between steps
            assert has_its_figure(finding, leads[finding["kind"]]), (finding, leads[finding["kind"]])
    if kind == "input_bound":
        [step] = (seen for label, seen in leads[kind].items() if label.startswith("step "))
        assert "training.py:61 in __getitem__" in step["text"]
    if kind == "unfused_attention":
        path = frame(tab, "attention").evaluate("""(g) => {
            const leaf = d3.greatest(g.__data__.leaves(), (one) => one.data.seconds);
            return leaf.ancestors().reverse().map(({ data }) => data.kind);
        }""")
        assert path == ["stream", "phase", "module", "module", "module", "operator", "kernel"]
        assert painted(tab, "timeline", "forward") > 0


def test_a_folder_of_dumps_shows_who_waits_for_whom(show, hang_dumps):
    tab = show(hang_dumps / "lock_gil_1st")
    [finding] = tab.report["findings"]
    assert has_its_figure(finding, follow_leads(tab, tab.report)["hang"])
    missing = tab.locator("#waits tr:has(.alarm) td:first-child").inner_text()
    assert missing == ", ".join(map(str, tab.report["hang"]["missing_ranks"]))


def test_those_runs_have_a_model_compiles_and_rates(coded, unchanging):
    report, _ = unchanging(coded)
    stream = report["streams"]["train"]
    assert report["compiles"] and stream["hot_lines"] and stream["modules"] and stream["flop_count"]["rates"]
    assert all(stream["throughput"][key] for key in ("tokens_per_s", "flops_per_step", "mfu"))
