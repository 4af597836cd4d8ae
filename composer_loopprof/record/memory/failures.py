"""Recognizing an error as a lack of memory, and reading its figures. This needs no torch."""

import errno
import re
from typing import Any

from ...calls import Exit, cause_of
from ...faults import ignoring
from ...store.schema import FailedAllocation, MemoryReading
from .host import host_reading

_ON_GPU = re.compile(r"(CUDA|HIP|XPU|MPS backend)( error:)? out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_ON_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")
_WORKER_KILLED = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: Killed")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50}
_SIZE = rf"(\d+(?:\.\d*)?) ({'|'.join(_UNITS)})"
_LONGEST_CHAIN, _LONGEST_MESSAGE = 10, 10_000


def failed_allocation(error: BaseException | None) -> FailedAllocation | None:
    """Describes the lack of memory behind an error, or gives None if it has another cause."""
    error, found = None if error is None else cause_of(error), None
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        own = _from_one(error)
        found = own if own and not (found and found.asked_bytes) else found
        # A trainer that gives up raises an error of its own, without the figures.
        error = error.__context__ if own and error.__cause__ is None else error.__cause__
    return found


def _from_one(error: BaseException) -> FailedAllocation | None:
    kind, text = error.type_name if isinstance(error, Exit) else type(error).__name__, ""
    if isinstance(error, RuntimeError | MemoryError):
        with ignoring(Exception):  # it may be of the user's own class
            text = str(error)[:_LONGEST_MESSAGE]
    asked = _size_in(text, "to allocate {}")
    is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or kind == "MemoryError" or is_refused or _ON_HOST.search(text):
        return FailedAllocation(on_gpu=False, asked_bytes=asked, memory=host_reading())
    if kind == "OutOfMemoryError" or _ON_GPU.search(text):
        unused = _size_in(text, "{} is reserved by PyTorch but unallocated")
        return FailedAllocation(
            on_gpu=True, asked_bytes=asked, unused_bytes=unused, memory=_card(text, unused)
        )
    return FailedAllocation(on_gpu=False, is_a_killed_worker=True) if _WORKER_KILLED.search(text) else None


def _sizes_in(text: str, pattern: str) -> list[int]:
    return [round(float(number) * _UNITS[unit]) for number, unit in re.findall(pattern.format(_SIZE), text)]


def _size_in(text: str, pattern: str) -> int | None:
    return next(iter(_sizes_in(text, pattern)), None)


def _card(text: str, unused: int | None) -> MemoryReading | None:
    """Reads torch's account of the card, which is of the very moment at which it ran out."""
    capacity, free = _size_in(text, "total capacity of {}"), _size_in(text, "of which {} is free")
    used, allowed = _size_in(text, "{} is allocated by PyTorch"), _size_in(text, "{} allowed")
    if capacity is None or free is None or used is None or unused is None:
        return None
    reserved, index = used + unused, re.search(r"GPU (\d+)", text)
    # In a container, this process is listed under another id. It is the one that holds what torch has.
    candidates = [size for size in _sizes_in(text, "has {} memory in use") if size >= reserved]
    own = _size_in(text, "this process has {}") or min(candidates, default=None)
    return MemoryReading(
        device=f"cuda:{index[1] if index else 0}",
        limit_bytes=allowed or capacity,
        limit_kind="fraction" if allowed else "card",
        capacity_bytes=capacity,
        usable_bytes=min(allowed or capacity, reserved + free),
        outside_bytes=own and max(0, own - reserved),
        other_processes_bytes=own and max(0, capacity - free - own),
        used_bytes=used,
    )


def share_of_layers_run(model: Any, module: str) -> float | None:
    """Estimates how far a forward pass had come in a module such as `blocks.3.mlp`, from its number."""
    names = module.split(".")
    for at, name in enumerate(names):
        if name.isdecimal():
            layers = list(model.get_submodule(".".join(names[:at])).children())
            return min(1.0, (int(name) + 1) / len(layers))
    return None
