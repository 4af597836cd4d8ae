"""What torchrun, Slurm, DeepSpeed, MPI and other launchers say about this process."""

import hashlib
import multiprocessing
import os
import re
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ..faults import ignoring
from ..store.runs import node_name, pid_space
from ..store.schema import Header

_PLACE = ("rank", "world_size", "local_rank", "local_world_size", "node_rank")
# The variables that hold each of _PLACE. The innermost launcher comes first: srun may start torchrun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"),
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK"),  # DeepSpeed's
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
# From here on, Slurm's steps are no srun's: the batch script, salloc's shell, an ssh session.
_SPECIAL_SLURM_STEPS = 0xFFFFFFF0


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
    if "local_world_size" not in place and world_size > 1 and multiprocessing.parent_process():
        place["local_world_size"] = _spawned_ranks(world_size)
        place.setdefault("local_rank", place.get("rank", 0) % place["local_world_size"])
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
    if "SLURM_PROCID" not in os.environ or _is_in_slurms_shell():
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


def _is_in_slurms_shell() -> bool:
    """Whether a batch script or a shell started this one process, with the variables of task 0 of many."""
    step = os.environ.get("SLURM_STEP_ID")
    if step is None:
        return os.environ.get("ENVIRONMENT") == "BATCH"
    if not step.isdecimal() or int(step) >= _SPECIAL_SLURM_STEPS:
        return True
    # `srun --pty bash`. The tasks of an srun that is typed there inherit the variable, but not the terminal.
    return "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal() is not None


def _spawned_ranks(world_size: int) -> int:
    """Counts this node's ranks where `mp.spawn` or multiprocessing started them, which set no variable."""

    def command(process: psutil.Process) -> str | None:
        with ignoring(psutil.Error):
            return re.sub(r"\d+", "", " ".join(process.cmdline()))  # each has its own pipe's number
        return None

    own, alike = command(psutil.Process()), 1
    with ignoring(psutil.Error):
        alike = max(1, [command(one) for one in psutil.Process(os.getppid()).children()].count(own))
    # The parent may have other children, such as a Manager's.
    return max(count for count in range(1, alike + 1) if world_size % count == 0)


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
    if (job_id := os.environ.get("SLURM_JOB_ID", "")).isdecimal() and restarts.isdecimal():
        starts[f"slurm {job_id}"] = int(restarts)
    # An agent keeps one folder, with a random name, and starts each worker in a new process group.
    # Its restart count would not do: it leaves out the restarts that another node caused.
    if agent := re.search(r"(\w+)[/\\]attempt_\d+", os.environ.get("TORCHELASTIC_ERROR_FILE", ""), re.ASCII):
        starts[f"torchrun {agent[1]}"] = os.getpgrp() if hasattr(os, "getpgrp") else os.getpid()
    return starts


def own_header(place: dict[str, int], **facts: Any) -> Header:
    """Gives a record's header with all that identifies this process. `facts` are its other fields."""
    return Header(
        rank=place["rank"],
        world_size=place["world_size"],
        node=node_name(),
        pid=os.getpid(),
        pid_space=pid_space(),
        launch=launch_id(),
        starts=supervisor_starts(),
        has_events=True,
        **facts,
    )
