"""The process's own memory and its limit, as Linux tells them. Elsewhere there is no reading."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...store.schema import MemoryReading
from ..cgroups import cgroups

_PROC = Path("/proc")
# For each version of cgroups, the file with the limit and the entries of memory.stat that count against it.
_CGROUP_FILES = {
    1: ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
    2: ("memory.max", ("anon", "shmem")),
}
_SIZE = re.compile(r"^(\w+):?\s+(\d+)( kB)?$", re.MULTILINE)


def _sizes_in(path: Path) -> dict[str, int]:
    """Reads a file whose lines each have a name and a size."""
    lines = _SIZE.findall(path.read_text(errors="replace"))
    return {name: int(size) * (1024 if unit else 1) for name, size, unit in lines}


def host_peak() -> int | None:
    """Returns the most that the process has had resident. `ru_maxrss` would count its parent's too."""
    with suppress(OSError):
        return _sizes_in(_PROC / "self/status").get("VmHWM")
    return None


def resident_bytes() -> int | None:
    with suppress(OSError), open(f"{_PROC}/self/statm", "rb", buffering=0) as file:
        return int(file.read(200).split()[1]) * mmap.PAGESIZE
    return None


def host_reading() -> MemoryReading | None:
    """Reads the process's memory, with the limit that leaves it the least."""
    with suppress(OSError, KeyError):  # a sandbox may show less than Linux does
        own = _sizes_in(_PROC / "self/status")
        used, in_files = own["VmRSS"], own.get("RssFile", 0)
        limit = min(_limits(used, used - in_files, own["VmSize"]), key=lambda one: one.usable_bytes or 0)
        limit.used_bytes, limit.file_bytes, limit.peak_bytes = used, in_files, own.get("VmHWM")
        return limit
    return None


def _limits(resident: int, anonymous: int, mapped: int) -> Iterator[MemoryReading]:
    def limit(kind: str, size: int, others: int | None = None, outside: int | None = None) -> MemoryReading:
        return MemoryReading(
            device="cpu",
            limit_kind=kind,
            limit_bytes=size,
            usable_bytes=size - (others or 0) - (outside or 0),
            outside_bytes=outside,
            other_processes_bytes=others,
        )

    node = _sizes_in(_PROC / "meminfo")
    yield limit("RAM", node["MemTotal"], max(0, node["MemTotal"] - node["MemAvailable"] - anonymous))
    for size, in_use in _cgroups():
        yield limit("cgroup", size, max(0, in_use - anonymous))
    with suppress(OSError):
        if found := re.search(
            r"^Max address space +(\d+)", (_PROC / "self/limits").read_text(), re.MULTILINE
        ):
            yield limit("address space", int(found[1]), outside=mapped - resident)


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yields the limit of each cgroup around the process, and what it holds that cannot be given back."""
    for folder, version in cgroups("memory"):
        name, held = _CGROUP_FILES[version]
        with suppress(OSError, ValueError):  # no limit is "max", or in version 1 nearly 2**63
            if (size := int((folder / name).read_text())) < 2**62:
                in_use = _sizes_in(folder / "memory.stat")
                yield size, sum(in_use.get(key, 0) for key in held)
