"""The faults that come from outside the job."""

import os
import resource
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil

from .plan import SIGNALS


@contextmanager
def small_disk(folder):
    """Mounts a file system of 16 MB on the folder, where we are allowed to."""
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "soak", folder]
    is_mounted = os.geteuid() == 0 and subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def strike(fault, job):
    """Waits for the fault's moment in a running job, and carries it out."""
    job.wait_for_step(fault.step)
    if job.ended.wait(fault.delay_s):
        return
    if fault.kind in SIGNALS:
        for pid in job.pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.Signals[fault.kind])
    elif fault.kind == "helper kills":
        _kill_helpers(job, pause_s=fault.seconds / 5)
    elif fault.kind == "full":
        with _filled(job.place.disk) if job.place.disk.is_mount() else _files_cannot_grow(job.pids):
            job.ended.wait(fault.seconds)
    elif fault.kind in ("io errors", "frozen"):
        job.place.flag(fault.kind).touch()
        job.ended.wait(fault.seconds)
        job.place.flag(fault.kind).unlink()


def _kill_helpers(job, pause_s):
    """Kills the job's helper processes, and then once more those that have replaced them."""
    for _ in range(2):
        while not (helpers := _helpers(job.pids)):
            if job.ended.wait(0.02):
                return
        for helper in helpers:
            with suppress(psutil.Error):
                helper.kill()
        job.ended.wait(pause_s)


def _helpers(pids):
    """Finds the children that run a program given with -c. The others are forks of the job."""
    with suppress(psutil.Error):
        return [child for pid in pids for child in psutil.Process(pid).children() if "-c" in child.cmdline()]
    return []


@contextmanager
def _filled(disk):
    ballast = disk / "ballast"
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    yield
    ballast.unlink()


@contextmanager
def _files_cannot_grow(pids):
    """Stands in for a full disk. It spares files of a page, since loaders pass their batches in those."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size):
        for pid in pids:
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, usual[1]))

    limit(4096)
    yield
    limit(usual[0])
