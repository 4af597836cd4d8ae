"""What each launcher's variables say about a process."""

import os
from unittest.mock import Mock

import pytest

from composer_loopprof import Profiler, load
from composer_loopprof.record import launchers, machine
from composer_loopprof.summary import analyse
from tests.support.cgroups import plant_cgroups
from tests.support.core import short_run

SRUN = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2"
SHELL = "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_TASKS_PER_NODE=8"
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
)


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))

    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    return set_variables


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0, 1, 0)),
        (TORCHRUN, (5, 8, 1, 4, 1)),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2),3", (9, 11, 1, 3, 2)),
        (f"{SRUN} SLURM_TASKS_PER_NODE=4(x2),3 RANK=9 WORLD_SIZE=11", (9, 11, 1, 3, 2)),
        (f"{SRUN} {TORCHRUN}", (5, 8, 1, 4, 1)),
        ("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8", (0, 1, 0, 1, 0)),
        (f"{SHELL} SLURM_STEP_ID=4294967290", (0, 1, 0, 1, 0)),  # salloc's shell
        (f"{SHELL} SLURM_STEP_ID=4294967290 {TORCHRUN}", (5, 8, 1, 4, 1)),
        ("RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_SIZE=8 CROSS_RANK=1", (11, 16, 3, 8, 1)),  # DeepSpeed's
        (OPEN_MPI, (5, 8, 1, 4, 1)),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4", (5, 8, 1, 4, 1)),
        ("WORLD_SIZE=2 LOCAL_RANK=1 NODE_RANK=0", (1, 2, 1, 2, 0)),  # Lightning's launcher
        ("WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1", (5, 8, 1, 4, 1)),
    ],
)
def test_the_place_in_the_job(launch, variables, expected):
    launch(variables)
    names = ("rank", "world_size", "local_rank", "local_world_size", "node_rank")
    assert launchers.placement() == dict(zip(names, expected, strict=True))


@pytest.mark.parametrize(("terminal", "world_size"), [("/dev/pts/3", 1), (None, 8)])
def test_sruns_shell_is_alone_and_an_srun_typed_there_is_not(launch, monkeypatch, terminal, world_size):
    launch(f"{SHELL} SLURM_STEP_ID=0 SLURM_PTY_PORT=40000")
    monkeypatch.setattr("psutil.Process.terminal", lambda _: terminal)
    assert launchers.placement()["world_size"] == world_size


def test_spawned_ranks_on_the_second_of_two_nodes(launch, monkeypatch):
    launch("RANK=6 WORLD_SIZE=8")
    spawned = [f"python -c spawn_main(pipe_handle={pipe})" for pipe in range(8, 13)]  # and a Manager
    children = [Mock(cmdline=command.split) for command in (*spawned, "python -c resource_tracker")]
    monkeypatch.setattr("multiprocessing.parent_process", object)
    monkeypatch.setattr(
        "psutil.Process", lambda *_: Mock(cmdline=spawned[2].split, children=lambda: children)
    )
    place = launchers.placement()
    assert (place["local_rank"], place["local_world_size"], place["node_rank"]) == (2, 4, 1)


def test_ranks_that_were_started_by_hand_share_their_nodes_cores(monkeypatch):
    monkeypatch.setattr(machine, "_allowed_cores", lambda _: 16)
    monkeypatch.setattr(machine, "cpu_quota", lambda: None)
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, node in enumerate("aab"):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setattr("composer_loopprof.record.launchers.node_name", node.__str__)
        short_run(Profiler(folder="run", trace_streams=[]))
    assert [analyse("run", None, rank).streams[0].cores for rank in range(3)] == [8, 8, 16]
    assert load("run").to_dict()["run"]["machine"]["local_world_size"] == 2


def test_nodes_share_a_launch_whatever_their_address_and_restart_count(launch):
    def launch_id(variables):
        launch(variables)
        return launchers.launch_id()

    first = launch_id("SLURM_JOB_ID=1 MASTER_ADDR=localhost TORCHELASTIC_RESTART_COUNT=1")
    assert first == launch_id("SLURM_JOB_ID=1 MASTER_ADDR=node0 TORCHELASTIC_RESTART_COUNT=0")
    assert first != launch_id("SLURM_JOB_ID=2 MASTER_ADDR=localhost TORCHELASTIC_RESTART_COUNT=1")


@pytest.mark.parametrize(
    ("files", "bound_to", "cores"),
    [
        ({"cpu.max": "max 100000"}, 64, 64),
        ({"cpu.max": "250000 100000"}, 64, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, 64),
        ({"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"}, 64, 8),
        ({}, 6, 24),
    ],
)
def test_the_cores_of_a_nodes_four_ranks(launch, monkeypatch, tmp_path, files, bound_to, cores):
    launch(TORCHRUN)
    plant_cgroups(monkeypatch, tmp_path, "4:cpu:/not/shown\n0::/not/shown", files)
    monkeypatch.setattr(os, "getppid", lambda: 1)
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda pid: set(range(64 if pid else bound_to)), raising=False
    )
    assert machine.machine(None)["cores"] == cores
