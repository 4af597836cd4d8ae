"""The collectives that this process has entered: from torch's flight recorder, or else counts and the stack.

Nothing here talks to another rank.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs

from ...store.communication import Communication, Group, Operation, agreed_size, collective_name
from ...store.flight_recorder import Dump, as_dump, communication_in, group_title
from ...text import ranges

_COLLECTIVES = {
    *("all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_coalesced", "all_to_all"),
    *("reduce_scatter", "broadcast", "reduce", "gather", "scatter", "barrier"),
}
# The functions of torch's in which DDP waits for a collective that it has started from C++.
_IMPLIED = {
    "_engine_run_backward": "all_reduce",
    "_pre_forward": "broadcast",
    "_distributed_broadcast_coalesced": "broadcast",
    "_sync_params_and_buffers": "broadcast",
    "_verify_param_shape_across_processes": "all_gather",
}


def is_from_collective(error: BaseException) -> bool:
    """Tells whether a backend has raised this, as after a timeout or when a peer has gone."""
    is_gloos = type(error) is RuntimeError and "gloo" in str(error)
    return is_gloos or (dist.is_available() and isinstance(error, dist.DistError))


def call_in(frame: FrameType | None) -> Communication:
    """Gives the operation that a thread's innermost frame is in. It has no groups yet."""
    if frame is None or not _is_distributed():
        return Communication()
    module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    name = collective_name(function)
    if module == "torch.distributed.distributed_c10d" and name in (*_COLLECTIVES, "send", "recv"):
        return Communication(pending=list(_operation(name, frame.f_locals)))
    if module == "torch.distributed.pipelining.schedules":
        return Communication(
            pending=[Operation(_pipeline_group(frame).group_name, "send or recv", is_p2p=True)]
        )
    return Communication(implied=_IMPLIED.get(function, "") if module.startswith("torch.") else "")


def communication(call: Communication) -> Communication | None:
    """Describes all groups, and what is unfinished in them. None if the job has none."""
    if not _is_distributed():
        return None
    listed = dict(dist.distributed_c10d._world.pg_group_ranks)  # with a number for those of other ranks
    members = {group: ranks for group, ranks in listed.items() if isinstance(group, dist.ProcessGroup)}
    groups = {group.group_name: _counted(group, list(ranks)) for group, ranks in members.items()}
    pending: list[Operation] = []
    for recorded in map(communication_in, _dumps({name for group in members for name in _backends(group)})):
        pending += [one for one in recorded.pending if one.group in groups]
        for name in recorded.groups.keys() & groups.keys():
            own, theirs = groups[name], recorded.groups[name]
            # A group that has two backends is in two recorders, which count apart.
            if not own.is_recorded or theirs.entered:
                groups[name] = structs.replace(theirs, title=own.title, ranks=own.ranks)
            else:
                own.counted = None
    for operation in call.pending if not pending else ():
        group = groups.get(operation.group)
        if group is None or (group.is_recorded and operation.is_on_device):
            continue
        group.has_p2p |= operation.is_p2p
        is_counted = operation.is_on_device and not operation.is_p2p
        pending.append(structs.replace(operation, number=group.entered if is_counted else None))
    return Communication(groups, pending, call.implied)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _backends(group: Any) -> set[str]:
    return {group._get_backend(device).name() for device in group._device_types}


def _is_on_device(group: Any) -> bool:
    return _backends(group) != {"gloo"}


def _counted(group: Any, ranks: list[int]) -> Group:
    described = Group(group_title(group.group_name, group.group_desc), ranges(ranks))
    with suppress(RuntimeError):  # some backends do not count
        count = group._get_sequence_number_for_group()
        if _is_on_device(group):
            described.entered = count
        else:  # gloo counts sends and receives too
            described.counted = count
    return described


def _dumps(backends: set[str]) -> Iterator[Dump]:
    """Yields what each flight recorder holds. NCCL has its own, and gloo has had one since torch 2.8."""
    c10d: Any = torch._C._distributed_c10d
    readers = [c10d._dump_nccl_trace_json] if hasattr(c10d, "_dump_nccl_trace_json") else []
    if hasattr(c10d, "FlightRecorderHook"):
        readers += [partial(c10d._dump_fr_trace_json, backend=name) for name in sorted(backends)]
    elif hasattr(c10d, "_dump_fr_trace_json"):
        readers.append(c10d._dump_fr_trace_json)
    for read in readers:
        # Listing the entries queries CUDA events, which would break the capture of a CUDA graph. Nothing is
        # unfinished during one.
        counters = as_dump(json.loads(read(includeCollectives=False)))
        yield counters if counters.is_idle else as_dump(json.loads(read(onlyActive=True)))


def _operation(name: str, arguments: dict[str, Any]) -> Iterator[Operation]:
    group = arguments.get("group") or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        return
    operation = Operation(group.group_name, name, is_on_device=_is_on_device(group))
    if name in ("send", "recv"):
        end = "dst" if name == "send" else "src"
        peer, within = arguments.get(end), arguments.get(f"group_{end}")
        if peer is None and within is not None:
            peer = dist.get_global_rank(group, within)
        yield structs.replace(operation, is_p2p=True, peer=None if peer is None else int(peer))
    elif isinstance(tensor := arguments.get("tensor", arguments.get("input_tensor")), torch.Tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        yield structs.replace(operation, size=agreed_size(name, tensor.numel(), dtype))
    else:
        yield operation


def _pipeline_group(frame: FrameType) -> Any:
    """Finds the group of the schedule that a frame belongs to, or that has called it."""
    for one in filter(None, (frame, frame.f_back)):
        if one.f_globals is frame.f_globals and (schedule := one.f_locals.get("self")) is not None:
            stages = getattr(schedule, "_stages", None) or [getattr(schedule, "_stage", None)]
            return getattr(stages[0], "group", None) or dist.group.WORLD
    return dist.group.WORLD
