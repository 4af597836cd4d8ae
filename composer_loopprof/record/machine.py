"""What the machine and its container allow this process."""

import math
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .cgroups import cpu_quota
from .devices import device_facts
from .launchers import placement


def machine(device: torch.device | None) -> dict[str, Any]:
    """The facts about this node that the report shows, and that advice depends on."""
    local_world_size = placement()["local_world_size"]
    cores, quota = _allowed_cores(local_world_size), cpu_quota()
    return {
        "cpu": _cpu_name(),
        "cpu_lacks": _half_types_lacking(),
        "cores": min(cores, math.ceil(quota.cores)) if quota else cores,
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


def _half_types_lacking() -> list[str]:
    """The half types in which torch has only slow, generic products on this CPU."""
    if platform.machine() not in ("x86_64", "AMD64"):  # torch has other fast paths on ARM
        return []
    with suppress(AttributeError, RuntimeError):  # a torch without oneDNN does not tell
        ops = torch.ops.mkldnn
        has = {"bfloat16": ops._is_mkldnn_bf16_supported(), "float16": ops._is_mkldnn_fp16_supported()}
        return [name for name, is_supported in has.items() if not is_supported]
    return []


def _cpu_name() -> str:
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()
