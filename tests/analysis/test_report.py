import csv
import io
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rich.cells import cell_len

from benchmarks.simulated import COLLECTION, write_run
from composer_loopprof import Profiler, load
from composer_loopprof.analysis.stats import stats
from composer_loopprof.phases import PHASES
from composer_loopprof.store import frames
from composer_loopprof.store.names import RECORDS
from composer_loopprof.store.schema import Chunk, LabelInfo
from tests.views.page.reading import page_of

from .support import add, report_of, together

DOCS = Path(__file__).parents[2] / "docs"


def test_statistics_agree_with_numpy_and_percentiles_skip_traced_steps():
    seconds = np.random.default_rng(0).random(50)
    is_traced = seconds > 0.8
    row = stats(SimpleNamespace(numbers=np.arange(50) + 7, is_traced=is_traced), np.arange(50), seconds)
    assert (row["total_s"], row["std_s"]) == pytest.approx((seconds.sum(), seconds.std(ddof=1)))
    assert (row["min_step"], row["max_step"]) == (seconds.argmin() + 7, seconds.argmax() + 7)
    assert row["p95_s"] == pytest.approx(np.percentile(seconds[~is_traced], 95))


def test_slowest_steps_come_first_with_the_part_that_grew():
    plant = together(
        add("Callback4", 0.4, 117),
        add("loss", 0.3, 30),
        add("forward", 0.2, 60),
        add(COLLECTION, 0.2, 60),
        add("data", 0.02, 90),  # smaller than forward and backward even so
    )
    listed = report_of(plant)["streams"]["train"]["slowest_steps"]
    assert [(step["step"], step["cause"]) for step in listed[:4]] == [
        (117, "Callback4 at batch_end"),
        (30, "loss"),
        (60, "garbage collection"),
        (90, "data"),
    ]
    assert len(listed) == 10 and listed[0]["seconds"] == pytest.approx(0.45, abs=0.005)
    assert listed[-1]["cause"] == "backward"  # an ordinary step's largest part


def test_a_handler_that_never_ran_is_not_triggered():
    (record,) = Path(write_run("run", steps=10), RECORDS).glob("*.record")
    known = sum(len(chunk.labels) for chunk in frames.read(record, Chunk))
    label = LabelInfo("callback", "save", "completed", PHASES.index("callbacks"))
    frames.append(record, Chunk(labels=[label], expected=[(0, 0), (0, known)]))
    summary = load("run")
    rows = {row["name"]: row for row in summary.to_dict()["streams"]["train"]["callbacks"]}
    assert (rows["save"]["count"], rows["save"]["mean_s"], rows["Callback0"]["count"]) == (0, None, 10)
    assert "not triggered: save at completed" in str(summary)


def plain_run(clock, name, **arguments):
    with Profiler(**{"folder": "run", "torch_prof": False, **arguments}) as profiler:
        for _ in profiler.iterate(range(12), stream=name):
            with profiler.marker(name):
                clock.advance(1)
    return profiler


@pytest.mark.parametrize("name", ["=1+1", "[/bold]", 'a,"b"\n\x1b[2J', "数据" * 60, "long " * 40])
def test_names_stay_text_and_lines_fit(clock, loopprof, name):
    plain_run(clock, name, trace_streams=[])
    text = loopprof("report", "run")[1]
    assert "\x1b" not in text and max(map(cell_len, text.splitlines())) <= 100
    assert name[:4] in text
    table = loopprof("report", "run", "--format", "csv")[1]
    assert table == load("run").to_csv()
    (marker,) = [row for row in csv.DictReader(io.StringIO(table)) if row["kind"] == "marker"]
    assert marker["count"] == "12" and name[:4] in marker["name"] and not marker["name"].startswith("=")


def test_trace_paths_are_whole_and_relative_to_the_run_folder(clock):
    name = "x" * 90 + ".{batch}.pt.trace.json"
    summary = plain_run(clock, "train", torch_prof_filename=name).summary()
    (trace,) = summary.to_dict()["traces"]
    assert f"\n  {Path(trace['path']).relative_to(Path('run').absolute())}\n" in str(summary)


def test_a_fault_in_the_analysis_does_not_reach_training(clock, monkeypatch):
    monkeypatch.setattr("composer_loopprof.analysis.results.find", lambda *_: 1 / 0)
    assert plain_run(clock, "train").summary().to_dict()["warnings"] == ["division by zero"]


def keys_in(value):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item)}
    return set(value) | keys_in(list(value.values())) if isinstance(value, dict) else set()


def test_every_key_and_column_is_documented(clock, loopprof):
    plain_run(clock, "train", torch_prof=True)
    write_run("slow", plant=add("data", 0.05), device=lambda times: times)
    commands = [("report", "run"), ("report", "slow"), ("compare", "slow", "slow")]
    keys = keys_in([json.loads(loopprof(*command, "--format", "json")[1]) for command in commands])
    columns = load("run").to_csv().splitlines()[0].split(",")
    documented = set(re.findall(r"`(\w+)`", (DOCS / "report.md").read_text()))
    assert {*keys, *columns} - {*PHASES, "train"} - documented == set()


def test_the_page_is_the_commands_and_has_each_findings_title(loopprof):
    summary = load(write_run("run", plant=together(add("data", 0.05), add("Callback1", 0.02))))
    assert summary.to_html().strip() == loopprof("report", "run", "--format", "html")[1].strip()
    titles = [finding["title"] for finding in page_of(summary.to_html())["findings"]]
    assert titles == ["Steps wait for data", "Callback1 is slow"]
