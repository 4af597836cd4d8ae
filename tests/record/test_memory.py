"""What the record says of memory, with no trace."""

import pytest
import torch
from pytest import approx
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from composer_loopprof import Profiler
from composer_loopprof.record.memory import host
from composer_loopprof.record.memory.card import Card
from composer_loopprof.record.memory.state import state_bytes
from composer_loopprof.store.folder import RunFolder
from tests.support.cgroups import plant_cgroups
from tests.support.simulated_gpu import SimulatedGpu
from tests.support.simulated_memory import CONTEXT_BYTES, MEMORY_BYTES

CPU, GB = torch.device("cpu"), 10**9


def record_in(folder):
    opened = RunFolder(folder)
    return opened.record(opened.run().by_rank()[0])


def test_a_job_on_the_cpu_has_its_peak_and_its_state():
    model = nn.Sequential(nn.Linear(50, 50, bias=False), nn.Linear(50, 50, bias=False), nn.Linear(50, 1))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    optimizer, profiler = torch.optim.Adam(model.parameters()), Profiler(folder="run", trace_streams=[])
    with profiler.attach(model, optimizer=optimizer), profiler:
        for batch in profiler.iterate([torch.ones(8, 50)] * 3):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    reading = record_in("run").memory(on_gpu=False)
    state = reading.parameters_bytes, reading.gradients_bytes, reading.optimizer_bytes, reading.batch
    assert state == (10_204, 10_000, 20_004, 8)
    assert reading.used_bytes <= reading.peak_bytes == approx(host.host_peak(), rel=0.05)
    assert reading.usable_bytes <= reading.limit_bytes and record_in("run").memory(on_gpu=True) is None


def test_only_a_ranks_own_shard_counts_and_a_flat_buffer_counts_once():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        sharded = DTensor.from_local(torch.ones(25), init_device_mesh("cpu", (4,)), [Shard(0)])
        model = nn.ParameterList([sharded, *torch.ones(10).split(5)])
        assert sharded.numel() == 100 and state_bytes([model], CPU)["parameters_bytes"] == 4 * 35
    finally:
        distributed.destroy_process_group()


def test_lazy_sparse_and_absent_parts_are_sized():
    model = nn.Sequential(nn.Embedding(100, 4, sparse=True), nn.LazyLinear(3))
    model[0](torch.tensor([1, 2])).mul(2).sum().backward()
    assert list(state_bytes([model, None], CPU).values()) == [1_600, 1_600, 2 * (8 + 16)]
    assert state_bytes([None, None], CPU) == {}


@pytest.mark.parametrize(
    ("line", "folder", "name", "held"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("0::/not/shown", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_hosts_limit_is_the_one_that_leaves_least(line, folder, name, held, tmp_path, monkeypatch):
    files = {
        "proc/self/status": "VmSize:\t 3000 kB\nVmHWM:\t 1500 kB\nVmRSS:\t 1000 kB\nRssFile:\t 0 kB\n",
        "proc/meminfo": "MemTotal: 90000 kB\nMemAvailable: 80000 kB\n",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(host, "_PROC", tmp_path / "proc")
    limits = {
        f"./{folder}/{name}": 8000 * 1024,
        f"./{folder}/step/{name}": "max",
        f"./{folder}/memory.stat": f"{held} {3000 * 1024}\nfile {4000 * 1024}",
    }
    plant_cgroups(monkeypatch, tmp_path / "cgroup", f"1:cpu:/\n{line}", limits)

    def limit():
        reading = host.host_reading()
        return reading.limit_kind, reading.limit_bytes // 1024, reading.usable_bytes // 1024

    assert limit() == ("cgroup", 8000, 6000)
    (tmp_path / "proc/self/limits").write_text(f"Max address space   {7000 * 1024}   unlimited   bytes\n")
    assert limit() == ("address space", 7000, 5000)


@pytest.mark.parametrize("resets", [False, True])
def test_a_gpus_true_peak_is_kept_and_the_jobs_own_counter_is_left_alone(resets, monkeypatch):
    memory = SimulatedGpu(monkeypatch).memory
    memory.fraction, reset = 0.5, torch._C._cuda_resetPeakMemoryStats
    profiler = Profiler(folder="run", trace_streams=[])
    with profiler:
        for step in profiler.iterate(range(9)):
            for phase, size in (("forward", 2 * GB), ("backward", (7 if step == 5 else 3) * GB)):
                with profiler.marker(phase):
                    memory.free(memory.allocate(size))
            if resets:
                torch.cuda.reset_peak_memory_stats(0)
    reading = record_in("run").memory(on_gpu=True)
    assert (reading.earlier_peak_bytes, reading.peak_bytes, reading.reserved_bytes) == (GB, 8 * GB, 8 * GB)
    assert (reading.peak_stream, reading.peak_phase) == ("train", "backward")
    assert (reading.limit_kind, reading.limit_bytes) == ("fraction", MEMORY_BYTES // 2)
    assert memory.peak == (GB if resets else 8 * GB) and torch._C._cuda_resetPeakMemoryStats is reset


def test_a_gpus_other_users_are_told_from_the_jobs_own_context(monkeypatch):
    SimulatedGpu(monkeypatch).memory.other_processes = 30 * GB
    card = Card(0)
    assert card.reading().usable_bytes is None
    card.read_other_use()
    reading = card.reading()
    assert (reading.outside_bytes, reading.other_processes_bytes) == (CONTEXT_BYTES, 30 * GB)
    assert reading.usable_bytes == MEMORY_BYTES - CONTEXT_BYTES - 30 * GB
