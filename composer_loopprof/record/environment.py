"""What the machine and the launcher say about this process."""

import hashlib
import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .devices import device_facts

_CGROUP = Path("/sys/fs/cgroup")
_PLACE = ("rank", "world_size", "local_rank", "local_world_size", "node_rank")
# The variables that hold each of _PLACE. The innermost launcher comes first: srun may start torchrun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"),
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Not MASTER_ADDR or torchrun's restart count: the nodes of one job can differ in both.
_LAUNCH_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


def placement() -> dict[str, int]:
    """This process's place in the job. Nothing here talks to another rank."""
    launchers = [*map(_read_place, _LAUNCHERS), _slurm_place()]
    if dist.is_available() and dist.is_initialized():
        launchers.insert(0, {"rank": dist.get_rank(), "world_size": dist.get_world_size()})
    world_size = next((one["world_size"] for one in launchers if "world_size" in one), 1)
    place = {"world_size": world_size}
    for launcher in reversed(launchers):
        if launcher.get("world_size", world_size) == world_size:  # else it started launchers, not ranks
            place |= launcher
    local_rank = place.setdefault("local_rank", 0)
    if "LOCAL_RANK" in os.environ and "RANK" not in os.environ:
        place.setdefault("local_world_size", _lightning_local_world_size(place))
    per_node = max(1, place.setdefault("local_world_size", 1))
    place.setdefault("rank", min(place.get("node_rank", 0) * per_node + local_rank, world_size - 1))
    place.setdefault("node_rank", place["rank"] // per_node if per_node > 1 else 0)
    return place


def _read_place(variables: tuple[str, ...]) -> dict[str, int]:
    values = (os.environ.get(variable, "") for variable in variables)
    return {name: int(value) for name, value in zip(_PLACE, values, strict=False) if value.isdecimal()}


def _slurm_place() -> dict[str, int]:
    # A batch script is one process, though it has the variables of task 0 of many.
    is_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if is_script or "SLURM_PROCID" not in os.environ:
        return {}
    place = _read_place(
        ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE", "SLURM_NODEID")
    )
    # "4(x2),3" means four tasks on each of two nodes, and three on the next.
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    nodes = 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        nodes += int(repeats or 1)
        if place.get("node_rank", 0) < nodes:
            return place | {"local_world_size": int(tasks)}
    return place


def _lightning_local_world_size(place: dict[str, int]) -> int:
    """Works out the ranks per node, which Lightning's launcher does not state."""
    if place.get("node_rank") and "rank" in place:
        return (place["rank"] - place["local_rank"]) // place["node_rank"]
    return min(place["world_size"], torch.cuda.device_count() or place["world_size"])


def launch_id() -> str:
    """An id that the ranks of one launch share."""
    values = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def supervisor_starts() -> dict[str, int]:
    """For each supervisor that may restart this job, a number that changes when it does."""
    starts = {}
    restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
    if (host_info := os.environ.get("SLURM_JOB_ID", "")).isdecimal() and restarts.isdecimal():
        starts[f"slurm {host_info}"] = int(restarts)
    # An agent keeps one folder, with a random name, and starts each worker in a new process group.
    # Its restart count would not do: it leaves out the restarts that another node caused.
    if agent := re.search(r"(\w+)[/\\]attempt_\d+", os.environ.get("TORCHELASTIC_ERROR_FILE", ""), re.ASCII):
        starts[f"torchrun {agent[1]}"] = os.getpgrp() if hasattr(os, "getpgrp") else os.getpid()
    return starts


def machine(device: torch.device | None) -> dict[str, Any]:
    """The facts about this node that the report shows, and that advice depends on."""
    local_world_size = placement()["local_world_size"]
    return {
        "cpu": _cpu_name(),
        "cores": min(_allowed_cores(local_world_size), math.ceil(cpu_quota() or 1e9)),
        **device_facts(device),
        "local_world_size": local_world_size,
        "torch": str(torch.__version__),
    }


def _allowed_cores(local_world_size: int) -> int:
    """The cores of all this node's ranks. srun and mpirun bind each rank to a part of their own cores."""
    try:
        own, launchers = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
    except (AttributeError, OSError):  # only Linux has it
        return os.cpu_count() or 1
    return min(len(own) * max(1, local_world_size), len(own | launchers))


def cpu_quota() -> float | None:
    """The cores' worth of time that a container may use, under cgroup v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no quota is "max" or -1
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                return quota / period
    return None


def throttled_s() -> float | None:
    """The time for which the container's quota has held its processes back, summed over cores."""
    for name, key, unit_s in (("cpu.stat", "throttled_usec", 1e-6), ("cpu/cpu.stat", "throttled_time", 1e-9)):
        with suppress(OSError, ValueError):
            words = (_CGROUP / name).read_text().split()
            return int(words[words.index(key) + 1]) * unit_s
    return None


def _cpu_name() -> str:
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()
