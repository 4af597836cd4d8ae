"""The memory of real jobs on the CPU, and of jobs on the simulated GPU that have no trace."""

import csv
import json
import os

import pytest
import torch
from pytest import approx
from torch import nn

from benchmarks.memory import JOBS, Text, measure, predicted
from composer_loopprof import Profiler, compare, cyclic_schedule, load, results
from composer_loopprof.cli.common import byte_size
from tests.support import forked
from tests.support.simulated_gpu import SimulatedGpu
from tests.support.simulated_memory import CONTEXT_BYTES

GB = 10**9
WEIGHTS = 4 * (500 * 200 + 200 * 1000)


def train(folder, batch, optimizer=torch.optim.Adam, clears_first=False, active=1, **options):
    model = nn.Sequential(nn.Linear(500, 200, bias=False), nn.ReLU(), nn.Linear(200, 1000, bias=False))
    update = optimizer(model.parameters())
    schedule = cyclic_schedule(skip_first=1, wait=0, warmup=1, active=active, repeat=1)
    profiler = Profiler(schedule, folder=folder, **options)
    with profiler.attach(model, optimizer=update), profiler:
        for inputs in profiler.iterate([torch.ones(batch, 500)] * 5):
            if clears_first:
                update.zero_grad()
            model(inputs).exp().sum().backward()
            update.step()
            if not clears_first:
                update.zero_grad()
    return load(folder)


@pytest.mark.parametrize(("clears_first", "active"), [(False, 1), (True, 1), (True, 2)])
def test_the_peak_has_its_parts_in_every_view(clears_first, active, capsys):
    summary = train("run", 2000, clears_first=clears_first, active=active)
    memory = summary.to_dict()["memory"]
    parts = memory["parts"]
    assert (memory["device"], memory["phase"], memory["batch"]) == ("cpu", "backward", 2000)
    assert sum(parts.values()) == memory["peak_bytes"] < memory["limit_bytes"]
    # The hidden layer, then the exponential and its gradient. The batch is `other`.
    expected = [WEIGHTS, 0, 2 * WEIGHTS, 4 * 2000 * (200 + 2 * 1000), 4 * 2000 * 500]
    assert list(parts.values()) == approx(expected, abs=100)
    assert {source["module"]: source["bytes"] for source in memory["sources"]}["1"] == 4 * 2000 * 200
    for text in (capsys.readouterr().err, str(summary)):
        assert "Memory: the peak of tensors is 25.2 MB on the CPU, in backward." in text
    rows = {(row["kind"], row["name"]): row["value"] for row in csv.DictReader(summary.to_csv().splitlines())}
    assert rows["memory_part", "parameters"] == str(WEIGHTS) and rows["memory", "batch"] == "2000"


def test_a_peak_in_the_update_names_the_fused_optimizer_and_a_comparison_shows_the_gain():
    before = train(
        "a", 2, lambda weights: torch.optim.Adam(weights, foreach=True), torch_prof_with_stack=True
    )
    after = train("b", 2, lambda weights: torch.optim.Adam(weights, fused=True))
    memory = before.to_dict()["memory"]
    assert memory["phase"] == "optimizer" and memory["sources"][0]["where"]["function"] == "train"
    assert "fused=True for the optimizer would free an estimated 1.2 MB" in " ".join(str(before).split())
    assert "fused=True for the optimizer would free" not in str(after)
    comparison = compare(before, after)
    assert comparison.to_dict()["memory"]["change_bytes"] == approx(-WEIGHTS, rel=0.02)
    assert "the peak goes 6 MB -> 4.81 MB" in str(comparison) and "the peak goes" in comparison.to_html()


@pytest.mark.parametrize("name", ["peak in the update", "accumulation", "the same under autocast"])
def test_one_batch_size_predicts_another(name):
    assert 0.9 <= predicted(name) / JOBS[name][3] <= 1


def test_what_checkpointing_would_free_is_about_what_it_frees():
    plain, recomputed = (measure(Text(recomputes=on), JOBS["transformer"][1](16)) for on in (False, True))
    assert plain.savings["checkpointing"] == approx(plain.peak_bytes - recomputed.peak_bytes, rel=0.2)
    assert "bf16" in plain.savings and "checkpointing" not in recomputed.savings


def test_another_cards_memory_is_the_limit(loopprof):
    train("run", 100)
    small, large = (
        json.loads(loopprof("report", "run", "--format=json", "--gpu-memory", size)[1])["memory"]
        for size in ("16GiB", "80 gb")
    )
    assert (small["limit_bytes"], large["limit_bytes"]) == (2**34, 80 * GB)
    assert 0.7 < small["largest_batch"] / (2**34 / (4 * 2700)) < 1 < large["largest_batch"] / 2**34 * 5000
    assert "not even a batch of 1 fits" in loopprof("report", "run", "--gpu-memory=2MB")[1]


@pytest.mark.parametrize("text", ["16GiB", "16 GiB", "16Gi", "16g", "16384MiB", "16.0G", "17179869184"])
def test_sizes_are_read_as_users_type_them(text):
    assert byte_size(text) == 2**34


@pytest.mark.parametrize("text", ["16", "", "GiB", "-1GB", "0GB", "16 gigs", "nanGB", "9999999TB"])
def test_a_size_that_is_none_is_refused(text, loopprof):
    status, _, error = loopprof("report", "run", f"--gpu-memory={text}")
    assert status == 2 and "such as 16GiB" in error


def train_a_rank():
    train("run", 3000 if os.environ["RANK"] == "1" else 100, quiet=True)


def test_a_rank_that_differs_is_named():
    forked.run(train_a_rank, world_size=2)
    assert "The peak of rank 1 is 36 MB, where the usual rank has" in " ".join(str(load("run")).split())


def train_on_a_gpu(monkeypatch, activations):
    memory = SimulatedGpu(monkeypatch).memory
    profiler = Profiler(folder="run", trace_streams=[])
    with profiler:
        for _ in profiler.iterate([torch.ones(8, 2)] * 4):
            with profiler.marker("backward"):
                memory.free(memory.allocate(activations))


def test_a_gpu_without_a_trace_has_its_true_peak(monkeypatch, capsys):
    train_on_a_gpu(monkeypatch, 9 * GB)
    memory = load("run").to_dict()["memory"]
    assert (memory["peak_bytes"], memory["limit_bytes"], memory["phase"]) == (10 * GB, 80 * GB, "backward")
    assert sum(memory["parts"].values()) == 10 * GB and memory["sources"] == []
    assert 0.7 < memory["largest_batch"] / (8 * (79 * GB - CONTEXT_BYTES) / (9 * GB)) < 1
    assert "the peak is 10 GB of 80 GB (12.5%) on cuda:0, in backward" in capsys.readouterr().err


def test_the_closing_table_of_a_long_run_has_the_peak(monkeypatch, capsys):
    monkeypatch.setattr(results, "_MOST_ROWS_READ", 1)
    train_on_a_gpu(monkeypatch, 69 * GB)
    assert "the peak is 70 GB of 80 GB" in capsys.readouterr().err
