"""What Linux tells about a real loop and its workers."""

import os
import subprocess
import sys
import time

import pytest
import torch

from composer_loopprof import Profiler
from composer_loopprof.analysis.cpu import cpu_use
from composer_loopprof.record import processes
from composer_loopprof.record.cgroups import cpu_quota
from composer_loopprof.record.processes import loader_workers, private_bytes
from composer_loopprof.summary import analyse
from tests.support.cgroups import plant_cgroups

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux")


class Pages(torch.utils.data.Dataset):
    """Its second sample writes to 100 MB that the worker shared until then."""

    def __init__(self):
        self.pages = bytearray(b"x") * 100_000_000

    def __getitem__(self, index):
        if index:
            self.pages[::4096] = bytes(len(self.pages[::4096]))
        return index


def test_a_workers_memory_leaves_out_shared_pages():
    chosen = []
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader, others, sizes = (
        torch.utils.data.DataLoader(Pages(), sampler=chosen, **options),
        loader_workers(),
        [],
    )
    for index in (0, 1):
        chosen[:] = [index]
        list(loader)
        (worker,) = set(loader_workers()) - set(others)
        sizes.append(private_bytes(worker))
    assert 90e6 < sizes[1] - sizes[0] < 150e6


def test_a_loop_that_shares_its_core_is_seen_to_wait():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
    try:
        profiler = Profiler(folder="run", trace_streams=[])
        with profiler:
            for _ in profiler.iterate(range(50)):
                end = time.monotonic() + 0.05
                while time.monotonic() < end:
                    pass
    finally:
        os.sched_setaffinity(0, cores)
        rival.kill()
        rival.wait()
    use = cpu_use(analyse("run", None, None).streams[0])
    assert use.cores == 1 and use.loop.waiting > 0.3 and use.others > 0.3
    assert use.loop.asked == pytest.approx(1, abs=0.3)


def test_a_job_under_a_quota_records_it_and_its_throttling(tmp_path, monkeypatch):
    plant_cgroups(monkeypatch, tmp_path, "0::/", {"cpu.max": "50000 100000"})
    profiler = Profiler(folder="run", trace_streams=[])
    with profiler:
        for step in profiler.iterate(range(50)):
            (tmp_path / "next").write_text(f"throttled_usec {25_000 * step}")
            (tmp_path / "next").replace(tmp_path / "cpu.stat")
            time.sleep(0.05)
    use = cpu_use(analyse("run", None, None).streams[0])
    assert use.quota == 0.5 and 0.1 < use.throttled < 0.6


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/user/job/step",
            {
                "user/cpu.max": "800000 100000",
                "user/job/cpu.max": "200000 100000",
                "user/job/cpu.stat": "nr_throttled 3\nthrottled_usec 1500000",
                "user/job/step/cpu.max": "max 100000",
                "user/job/step/cpu.stat": "throttled_usec 0",
            },
        ),
        (
            "5:cpuset:/other\n4:cpu,cpuacct:/job",
            {
                "cpu/job/cpu.cfs_quota_us": 200000,
                "cpu/job/cpu.cfs_period_us": 100000,
                "cpu/job/cpu.stat": "throttled_time 1500000000",
            },
        ),
    ],
)
def test_the_tightest_quota_and_its_throttling_are_found(membership, files, tmp_path, monkeypatch):
    plant_cgroups(monkeypatch, tmp_path, membership, files)
    assert (cpu_quota().cores, cpu_quota().throttled_s()) == (2, pytest.approx(1.5))


def test_cores_keep_their_numbers_beside_an_offline_one(tmp_path, monkeypatch):
    second = os.sysconf("SC_CLK_TCK")
    lines = ["cpu  9 9 9 9", f"cpu0 {second} 0 {second} 77", f"cpu2 0 {5 * second} 0 77", "intr 1 2 3 4"]
    (tmp_path / "stat").write_text("\n".join(lines))
    monkeypatch.setattr(processes, "_PROC", tmp_path)
    assert dict(processes.core_times()) == {0: 2, 2: 5}
