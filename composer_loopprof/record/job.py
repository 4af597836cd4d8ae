"""What a host says about its job, and what the machine and the launcher say."""

import hashlib
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct

from ..store.saver import Upload

_LAUNCH_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
)


class Timestamp(Struct):
    epoch: int = 0
    batch: int = 0
    batch_in_epoch: int = 0


@dataclass(eq=False)
class Job:
    """One trainer's life. Its calls go into one attempt."""

    host: str
    run_name: str = field(default_factory=lambda: os.environ.get("RUN_NAME", "loopprof_run"))
    resumed: bool = False
    first_step: int = 0
    # Where the model is. None: ask CUDA whether this process uses it.
    device: torch.device | None = None
    # The host's own timestamp, for file names and trace handlers. None: the current stream's.
    timestamp: Callable[[], Any] | None = None
    upload: Upload | None = None

    def cuda_device(self) -> int | None:
        if self.device is not None and self.device.type != "cuda":
            return None
        if self.device is not None and self.device.index is not None:
            return int(self.device.index)
        if not torch.cuda.is_initialized():
            return None
        # Memory in use shows that the job has a context there, so that we create none.
        current = int(torch.cuda.current_device())
        return current if self.device is not None or torch.cuda.memory_reserved(current) else None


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


def loader_facts(loader: object) -> dict[str, Any]:
    """The settings that advice and comparisons refer to."""
    facts = {}
    for name in ("batch_size", "num_workers", "persistent_workers", "prefetch_factor", "pin_memory"):
        with suppress(Exception):
            if isinstance(value := getattr(loader, name), int):
                facts[name] = value
    if type(loader).__name__ == "DataLoaderDispatcher" and placement()["world_size"] > 1:  # Accelerate's
        facts["dispatched"] = True
    return facts


def length_of(loader: Any) -> int | None:
    with suppress(Exception):
        return len(loader)
    return None
