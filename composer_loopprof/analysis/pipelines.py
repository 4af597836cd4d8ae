"""Whether a job's ranks are stages of a pipeline. Those do unlike work, and wait for each other by design."""

from .streams import Stream

_SCHEDULES = (b"torch/distributed/pipelining/", b"deepspeed/runtime/pipe/", b"/pipeline_parallel/schedules")


def is_pipelined(streams: list[Stream]) -> bool:
    """Tells from a rank's stack samples, which then have the frames of a schedule."""
    stacks = streams[0].record.packed_stacks if streams else []
    return any(schedule in stack for stack in stacks for schedule in _SCHEDULES)
