"""`report` and the TensorBoard tab on a folder of plain torch.profiler traces."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx

from benchmarks.simulated import write_run
from composer_loopprof import load
from composer_loopprof.tensorboard_plugin.log_folder import LogFolder
from tests.support.cuda_trace import CudaTrace


def trace_of(rank, first_step=0, world_size=3, wait_us=0):
    trace = CudaTrace(rank, world_size)
    for _ in trace.steps(2, first_step):
        trace.launch(40_000 - wait_us)
        trace.all_reduce(1000 + wait_us)
        trace.synchronize()
    return trace


@pytest.fixture
def folder():
    """Two cycles of three ranks, of which rank 1 is late. Names tell nothing, and some are gzipped."""
    for rank, name in enumerate("cba"):
        for step, suffix in ((0, ".json"), (10, ".pt.trace.json.gz")):
            trace_of(rank, step, wait_us=20_000 * (rank != 1)).write(f"logs/job/{name}{step}{suffix}")
    Path("logs/job/config.json").write_text('{"rank": 5}')
    return Path("logs/job")


def test_ranks_are_compared_and_cycles_are_added_up(loopprof, folder):
    status, output, error = loopprof("report", folder, "--format=json")
    report = json.loads(output)
    assert (status, error, report["warnings"], len(report["traces"])) == (0, "", [], 6)
    assert (report["trace"]["steps"], report["trace"]["rank"], report["trace"]["ranks"]) == (4, 0, [0, 1, 2])
    row = {"name": "nccl:all_reduce", "count": 4, "transfer_s": 0.004, "wait_s": 0.16 / 3, "last_rank": 1}
    assert report["collectives"] == [approx(row)]
    [found] = report["findings"]
    assert (found["kind"], found["rank"], found["seconds"]) == ("straggler", 1, approx(0.08))
    assert load(folder, rank=1).to_dict()["trace"]["gpu"]["communication_s"] == approx(0.004)


@pytest.mark.parametrize("format", ["text", "csv", "html"])
def test_every_format(loopprof, folder, format):
    status, output, _ = loopprof("report", folder, "--format", format)
    assert status == 0 and "nccl:all_reduce" in output


def test_a_damaged_file_is_named_and_the_rest_is_read(loopprof, folder):
    for path in folder.glob("a*"):
        path.unlink()
    (folder / "a.pt.trace.json").write_text('{"traceEvents": [{"ph"')
    status, output, error = loopprof("report", folder)
    assert status == 0 and "a.pt.trace.json cannot be read" in error
    assert "no trace of rank 2" in output and "wait for rank 1" in output


def test_refusals(loopprof, folder):
    assert "no trace of rank 9; it has 0-2" in loopprof("report", folder, "--rank=9")[2]
    Path("bad").mkdir()
    Path("bad/a.pt.trace.json").write_text("{")
    status, output, error = loopprof("report", "bad")
    assert (status, output) == (2, "") and "cannot be read as a trace" in error


def test_a_second_run_into_the_same_folder_is_matched_with_itself():
    for time, wait_us in ((1, 0), (2, 5000)):
        for rank in (0, 1):
            trace_of(rank, world_size=2, wait_us=wait_us).write(f"logs/worker{rank}.{time}.pt.trace.json")
    [row] = load("logs").to_dict()["collectives"]
    assert (row["count"], row["transfer_s"], row["wait_s"]) == (4, approx(0.014), 0)


@pytest.mark.parametrize("other", [{"world_size": 8}, {"card": "Tesla T4"}, {"name": "bert.7"}])
def test_the_traces_of_another_job_are_not_added(other):
    for name in ("resnet.1", "resnet.2"):
        trace_of(0).write(f"logs/{name}.pt.trace.json")
    trace = trace_of(0, world_size=other.get("world_size", 3))
    trace.header["deviceProperties"][0]["name"] = other.get("card", "NVIDIA A100-SXM4-80GB")
    trace.write(f"logs/{other.get('name', 'resnet.7')}.pt.trace.json")
    report = load("logs").to_dict()
    assert report["trace"]["steps"] == 4 and len(report["traces"]) == 2
    assert "traces of 2 jobs" in report["warnings"][0] and ".7.pt.trace.json" in report["warnings"][0]


def test_workers_without_a_rank_are_not_added_up():
    for name in ("host_1.100", "host_1.200", "host_2.100"):
        trace_of(None).write(f"logs/{name}.pt.trace.json")
    report = load("logs").to_dict()
    assert (report["trace"]["ranks"], report["trace"]["steps"]) == ([0, 1], 4)
    assert "rank 0 for host_1.100" in report["warnings"][0]


def test_kernels_without_a_time_give_a_warning_and_no_finding():
    trace = trace_of(None)
    for kernel in [event for event in trace.events if event["cat"] == "kernel"][2:]:
        kernel.update(ts=0, dur=0)
    summary = load(trace.write())
    assert summary.to_dict()["findings"] == [] and "2 of 4 kernels have no time" in str(summary)


def test_a_trace_without_a_gpu_can_wait_for_data():
    trace = CudaTrace()
    for _ in trace.steps(3):
        trace.work(30_000)
        trace.work(10_000, "aten::mm")
    [found] = load(trace.write()).to_dict()["findings"]
    assert (found["kind"], found["seconds"]) == ("input_bound", approx(0.09, rel=0.01))


def test_the_tab_lists_a_folder_of_traces_but_not_those_of_a_run(folder):
    write_run("logs/run", steps=10)
    trace_of(0).write("logs/run/more/rank0.pt.trace.json")
    trace_of(0).write("logs/old/torch_traces/rank0.4.pt.trace.json")
    assert set(LogFolder("logs").run_folders()) == {"job", "run", "old/torch_traces"}
    assert list(LogFolder("logs/job").run_folders()) == ["."]


def test_the_tab_opens_each_trace_and_sees_new_ones(folder):
    logs = LogFolder("logs")
    page = logs.page("job", None, 2)
    data = json.loads(gzip.decompress(page.content))
    assert [cycle["rank"] for cycle in data["cycles"]] == [2, 2, 0, 0, 1, 1]
    [collectives] = [table for table in data["streams"][0]["tables"] if table["title"] == "Collectives"]
    assert data["findings"][0]["rank"] == collectives["rows"][0]["last_rank"] == 1
    assert "timeline" in json.loads(gzip.decompress(page.drawing(data["cycles"][0]["id"])))
    trace_of(0, 20).write(folder / "new.pt.trace.json")
    assert logs.page("job", None, 2).version != page.version


def test_the_tab_follows_no_link_out_of_the_folder(folder):
    (folder / "link.pt.trace.json").symlink_to(Path(trace_of(0).write("outside.json")).absolute())
    data = json.loads(gzip.decompress(LogFolder("logs").page("job", None, None).content))
    assert data["streams"] == [] and "is a link out of" in data["notices"][0]


def busy_trace(rank):
    """Has something for each rule."""
    trace = CudaTrace(rank)
    for _ in trace.steps(1):
        trace.reserve(1)
        trace.work(3000)
        trace.copy(3000, 10**6)
        trace.launch(9000, "volta_sgemm")
        with trace.frame("train.py(1): f"):
            trace.item()
        trace.work(3000, "aten::sort")
        trace.all_reduce(5000 * (1 + rank))
    return trace


ODD_VALUES = [None, True, -1, 0, 2**70, 0.5, 1e19, -1e19, "", "7", [], {}]


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_odd_values_give_a_valid_report(loopprof, data):
    trace = busy_trace(0)
    parts = [*trace.events, *(event["args"] for event in trace.events), *trace.header["deviceProperties"]]
    fields = [(part, key) for part in (*parts, trace.header["distributedInfo"]) for key in part]
    changes = st.tuples(st.sampled_from(range(len(fields))), st.sampled_from(ODD_VALUES))
    for index, value in data.draw(st.lists(changes, max_size=4)):
        part, key = fields[index]
        part[key] = value
    trace.write("logs/a.pt.trace.json")
    busy_trace(1).write("logs/b.pt.trace.json")
    assert loopprof("report", "logs")[0] == 0
    findings = json.loads(loopprof("report", "logs", "--format=json")[1])["findings"]
    assert all(finding["seconds"] > 0 for finding in findings)
