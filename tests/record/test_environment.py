"""What each launcher's variables say about a process."""

import os

import pytest

from composer_loopprof.record import environment

SRUN = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2"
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
        (OPEN_MPI, (5, 8, 1, 4, 1)),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4", (5, 8, 1, 4, 1)),
        ("WORLD_SIZE=2 LOCAL_RANK=1 NODE_RANK=0", (1, 2, 1, 2, 0)),  # Lightning's launcher
        ("WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1", (5, 8, 1, 4, 1)),
    ],
)
def test_the_place_in_the_job(launch, variables, expected):
    launch(variables)
    names = ("rank", "world_size", "local_rank", "local_world_size", "node_rank")
    assert environment.placement() == dict(zip(names, expected, strict=True))


def test_nodes_share_a_launch_whatever_their_address_and_restart_count(launch):
    def launch_id(variables):
        launch(variables)
        return environment.launch_id()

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
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(environment, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "getppid", lambda: 1)
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda pid: set(range(64 if pid else bound_to)), raising=False
    )
    assert environment.machine(None)["cores"] == cores
