"""What Linux tells about this process and its loader workers. Elsewhere these find nothing."""

import multiprocessing.process
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")
WORKER_NAME = "pt_data_worker"  # as torch names them, and we those of torchdata


def loader_workers() -> list[int]:
    """Returns the process ids of this process's DataLoader workers, under any start method."""
    workers = []
    # Not active_children(), which reaps children that the loader is waiting for.
    for child in list(multiprocessing.process._children):  # type: ignore[attr-defined]
        with suppress(OSError, ValueError):  # it has ended
            if (_PROC / str(child.pid) / "comm").read_bytes().strip() == WORKER_NAME.encode():
                workers.append(child.pid)
    return workers


def worker_cores() -> int:
    """Counts the cores that any of the DataLoader workers may run on."""
    cores: set[int] = set()
    for pid in loader_workers():
        with suppress(OSError):  # it has ended
            cores |= os.sched_getaffinity(pid)
    return len(cores)


def thread_times(pid: int) -> Iterator[tuple[int, float, float]]:
    """Yields each thread's id, its seconds on a core, and its seconds spent waiting for one."""
    with suppress(OSError):
        for thread in os.listdir(_PROC / str(pid) / "task"):
            with suppress(OSError), open(f"{_PROC}/{pid}/task/{thread}/schedstat", "rb", buffering=0) as file:
                running_ns, waiting_ns, _ = file.read(100).split()
                yield int(thread), int(running_ns) / 1e9, int(waiting_ns) / 1e9


def core_times() -> Iterator[tuple[int, float]]:
    """Yields each core's number and its busy seconds. psutil drops the numbers, which skip offline cores."""
    with suppress(OSError):
        text = (_PROC / "stat").read_text()
        for number, *ticks in re.findall(r"^cpu(\d+) (\d+) (\d+) (\d+)", text, re.MULTILINE):
            yield int(number), sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")  # user, nice and system


def private_bytes(pid: int) -> int:
    """Returns the size of the pages that a process has written to and shares with no other.

    Pages of mapped files are not among them: the system takes those back when it needs to.
    """
    lines = (_PROC / str(pid) / "smaps_rollup").read_bytes().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(b"Private_Dirty:"))
