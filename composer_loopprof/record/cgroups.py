"""The cgroups around this process, in which a container, Slurm or systemd sets its limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Cgroup(NamedTuple):
    folder: Path  # it may not exist: a container can see its own cgroup as the root
    version: int


def cgroups(controller: str) -> Iterator[Cgroup]:
    """Yields the process's cgroup for a controller, such as "cpu", and its parents."""
    with suppress(OSError):  # only Linux has them
        for line in _MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, version = (_MOUNT / controller, 1) if controllers else (_MOUNT, 2)
                own = Path(path.lstrip("/"))
                yield from (Cgroup(root / part, version) for part in (own, *own.parents))


class CpuQuota(NamedTuple):
    cores: float  # the cores' worth of time that the cgroup may use
    cgroup: Cgroup

    def throttled_s(self) -> float | None:
        """Reads for how long the quota has held its processes back, summed over cores."""
        key, unit_s = ("throttled_usec", 1e-6) if self.cgroup.version == 2 else ("throttled_time", 1e-9)
        with suppress(OSError, ValueError):
            words = (self.cgroup.folder / "cpu.stat").read_text().split()
            return int(words[words.index(key) + 1]) * unit_s
        return None


def cpu_quota() -> CpuQuota | None:
    """Gives the tightest quota around this process."""
    quotas = []
    for cgroup in cgroups("cpu"):
        files = ["cpu.max"] if cgroup.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no quota is "max" or -1
            quota, period = (
                int(word) for name in files for word in (cgroup.folder / name).read_text().split()
            )
            if quota > 0:
                quotas.append(CpuQuota(quota / period, cgroup))
    return min(quotas, key=lambda one: one.cores, default=None)
