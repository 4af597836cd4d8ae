"""Two real gloo ranks on loopback."""

import io
import json
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from composer_loopprof import JSONTraceHandler, Profiler, cyclic_schedule, load
from tests.support import forked
from tests.support.composer_job import Samples, trainer
from tests.support.processes import tensorboard
from tests.support.torch_tb import loaded_runs, view
from tests.support.traces import assert_nested, read_json, spans, trace_paths

COLLECTIVES = (
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "all_gather",
    "all_gather_object",
)


def sharded(batches):
    samples = Samples(2 * batches)
    return DataLoader(samples, sampler=DistributedSampler(samples, shuffle=False))


def counted_job(is_profiled):
    calls = []
    for name in COLLECTIVES:
        original = getattr(dist, name)
        setattr(
            dist,
            name,
            lambda *a, name=name, original=original, **k: (calls.append(name), original(*a, **k))[1],
        )
    profiler = Profiler(cyclic_schedule(active=2, repeat=0), JSONTraceHandler()) if is_profiled else None
    job = trainer(profiler, train_dataloader=sharded(6))
    job.fit()
    job.close()
    # The group's own count covers DDP's buckets too.
    calls.append(dist.group.WORLD._get_sequence_number_for_group())
    Path(f"calls-{is_profiled}-{dist.get_rank()}").write_text(json.dumps(calls))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("ranks"))
        for is_profiled in (True, False):
            forked.run(counted_job, is_profiled, world_size=2)
    return folder


def test_the_collectives_are_the_same_with_and_without_the_profiler(two_ranks):
    for rank in (0, 1):
        calls = read_json(two_ranks / f"calls-True-{rank}")
        assert calls == read_json(two_ranks / f"calls-False-{rank}") and calls[-1] > 12


def closing_job():
    with redirect_stderr(printed := io.StringIO()):
        job_with([0, 1], [])
    Path(f"printed{dist.get_rank()}").write_text(printed.getvalue())


def test_rank_0_alone_prints_the_closing_table_and_says_so():
    forked.run(closing_job, world_size=2)
    assert "This is rank 0 of 2" in Path("printed0").read_text()
    assert "Where the time went" not in Path("printed1").read_text()


def test_both_ranks_are_in_the_distributed_view(two_ranks):
    with tensorboard(two_ranks / "run") as server:
        run = loaded_runs(server, 2)[0]
        overlap = view(server, "distributed/overlap", run, "Distributed")
    assert {step: sorted(workers) for step, workers in overlap["data"].items()} == {
        step: ["rank0", "rank1"] for step in ("1", "2", "all")
    }


def test_the_json_handler_merges_the_ranks(two_ranks):
    events = read_json(two_ranks / "run/traces/merged_trace.json")
    assert Counter(e["pid"] for e in events if (e["ph"], e["name"]) == ("B", "event/batch")) == {0: 4, 1: 4}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ([], {"rank 0: CPU": [1, 2, 4, 5], "rank 1: CPU": [1, 2, 4, 5]}),
        (["--ranks", "1", "--steps", "3-4"], {"rank 1: CPU": [4, 5]}),
    ],
)
def test_merge_joins_ranks_and_cycles(two_ranks, loopprof, choice, expected):
    assert loopprof("merge", two_ranks / "run", "-o", "all.json.gz", *choice)[0] == 0
    events = read_json("all.json.gz")["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    steps = {name: [] for name in processes.values()}
    for span in spans("all.json.gz"):
        if span["name"].startswith("ProfilerStep#"):
            steps[processes[span["pid"]]].append(int(span["name"][13:]))
    assert steps == expected
    flows = Counter(event["id"] for event in events if event["ph"] == "s")
    assert set(flows.values()) == {1}
    assert_nested("all.json.gz")


def uneven_job():
    rank = dist.get_rank()
    samples = Samples(5 + 3 * rank)
    batches = DataLoader(samples, sampler=DistributedSampler(samples, num_replicas=1, rank=0))
    schedule = cyclic_schedule(skip_first=rank, active=3 + 3 * rank)
    trainer(Profiler(schedule), train_dataloader=batches, max_duration="2ep").fit()


def test_uneven_ranks_with_different_schedules_finish():
    forked.run(uneven_job, world_size=2)
    assert [load("run", rank=rank).to_dict()["streams"]["train"]["steps"] for rank in (0, 1)] == [10, 10]
    traces = sorted((trace["rank"], trace["steps"]) for trace in load("run").to_dict()["traces"])
    assert traces == [(0, [1, 2, 3]), (0, [6, 7, 8]), (1, [2, 3, 4]), (1, [7, 8, 9])]


def job_with(profiled_ranks, tracing_ranks):
    profiler = Profiler(cyclic_schedule(), ranks=tracing_ranks) if dist.get_rank() in profiled_ranks else None
    trainer(profiler, train_dataloader=sharded(6)).fit()


@pytest.mark.parametrize(("profiled", "tracing"), [([1], None), ([0, 1], [1])])
def test_only_some_ranks_are_profiled_or_traced(profiled, tracing):
    forked.run(job_with, profiled, tracing, world_size=2)
    assert load("run").to_dict()["run"]["ranks"] == profiled
    assert [path.name for path in trace_paths("run")] == ["rank1.5.pt.trace.json"]
