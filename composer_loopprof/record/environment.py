"""What the machine and the launcher say about this process."""

import hashlib
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_LAUNCH_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
)


def placement() -> dict[str, int]:
    """This process's place in the job. Nothing here talks to another rank."""

    def variable(default: int, *names: str) -> int:
        return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), default)

    grouped = dist.is_available() and dist.is_initialized()
    return {
        "rank": dist.get_rank() if grouped else variable(0, "RANK"),
        "world_size": dist.get_world_size() if grouped else variable(1, "WORLD_SIZE"),
        "local_rank": variable(0, "LOCAL_RANK"),
        "local_world_size": variable(1, "LOCAL_WORLD_SIZE"),
        "node_rank": variable(0, "NODE_RANK", "GROUP_RANK"),
    }


def launch_id() -> str:
    values = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def machine(cuda_device: int | None) -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpu": None if cuda_device is None else torch.cuda.get_device_name(cuda_device),
        "local_world_size": placement()["local_world_size"],
        "torch": str(torch.__version__),
    }


def _cpu_name() -> str:
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()
