"""Which accelerator a job uses. Nothing here makes a context on any device."""

import sys
from typing import Any

import torch

from ..faults import ignoring

# These devices finish their work before a call returns, so the CPU's clock times them rightly.
_SYNCHRONOUS = ("cpu", "meta")


def accelerator(stated: torch.device | None) -> torch.device | None:
    """Gives the job's accelerator, or None if it has none so far. A CUDA device comes with its index.

    Args:
        stated: Where the trainer or the model says that the work runs. None: ask torch what is in use.
    """
    if stated is None:
        return _cuda_in_use() or _other_in_use()
    if stated.type == "cuda" and stated.index is None:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    return None if stated.type in _SYNCHRONOUS else stated


def _cuda_in_use() -> torch.device | None:
    """Memory in use shows that the job has a context on a device."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    if not torch.cuda.memory_reserved(index):
        index = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved, default=index)
    return torch.device("cuda", index) if torch.cuda.memory_reserved(index) else None


def _other_in_use() -> torch.device | None:
    if torch.xpu.is_initialized():
        return torch.device("xpu")
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return torch.device("mps")
    # These two come in packages that a job imports in order to use them.
    for package, kind in (("torch_xla", "xla"), ("habana_frameworks.torch", "hpu")):
        if package in sys.modules:
            return torch.device(kind)
    return None


def device_facts(device: torch.device | None) -> dict[str, Any]:
    """Gives the device's entries in a record's `machine`."""
    if device is None:
        return {"gpu": None}
    if device.type != "cuda":
        return {"gpu": None, "untimed_device": device.type}
    facts: dict[str, Any] = {"gpu": torch.cuda.get_device_name(device.index)}
    with ignoring(Exception):
        facts["gpu_memory_gb"] = torch.cuda.get_device_properties(device.index).total_memory / 1e9
    return facts


def nvml_handle(index: int) -> Any:
    """Finds a CUDA device in NVML. Their numbers can differ, because CUDA puts the fastest card first."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")


def gpu_activity(index: int) -> dict[str, float]:
    """Reads a GPU's utilization and clock. It raises where the driver has no answer."""
    if torch.version.hip:
        utilization, clock = torch.cuda.utilization(index), torch.cuda.clock_rate(index)
    else:
        import pynvml

        handle = nvml_handle(index)
        utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        clock = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
    return {"utilization_percent": utilization, "clock_mhz": clock}


def untimed_warning(device: torch.device) -> str:
    return (
        f"this job runs on {device.type.upper()}, and only CUDA devices can be timed. All times are the "
        "host's: a phase that waits for the device looks slow, so no finding is drawn from them."
    )
