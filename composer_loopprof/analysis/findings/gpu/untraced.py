"""A GPU that waits for the host, as the device clock and the stack samples show it without a trace."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from ....store.schema import HOST_PACED
from ....text import duration
from ...after_tracing import estimated_s
from ...stacks import Work
from ...streams import Stream
from ..base import LEAST_SHARE, Claim, Context, Finding
from .idle import CUDA_GRAPHS, IDLE_SHARE, launch_advice, unknown_cause_advice
from .traced import traced_gpus

# Without an estimate of the idle time, the host must set the pace in this much of a step.
HOST_PACED_SHARE = 0.6
_WAITING_SHARE = 0.3
# Calls that return only once the GPU has caught up, or may.
_WAITS = ("item", "tolist", "cpu", "synchronize", "_cuda_synchronize", "nonzero", "to", "cuda")
_LEAST_READINGS = 3


def gpu_waits_for_host(context: Context) -> Iterator[Finding]:
    """Finds a stream without traced kernels whose GPU's queue stays empty while the host launches work."""
    for stream in context.streams:
        if not (claim := untraced_idle(stream, context)):
            continue
        paced_s = stream.in_steps_s(cast(np.ndarray, stream.quantity(HOST_PACED)))
        totals = (paced_s, stream.in_steps_s(stream.without_profiler), claim.seconds or 0.0)
        paced, step, idle = (duration(one / stream.step_count) for one in totals)
        busy = _busy_share(stream)
        evidence = (
            f"In {stream.name}, the GPU waits for the host: its queue is almost empty for {paced} of a "
            f"{step} step. It is idle for {'up to' if busy is None else 'an estimated'} {idle} a step"
        )
        remarks = "No kernels were traced, so its idle time was not measured."
        if busy is not None:
            remarks += f" The estimate is from its utilization of {busy:.0%}."
        advice, fix = unknown_cause_advice(context), None
        if _sampled_shares(stream)[1] >= 0.5:
            advice, fix = launch_advice(context, stream, context.digests[stream.name]), CUDA_GRAPHS
        yield Finding("gpu_idle", "The GPU waits for the host", "gpu", claim, evidence, advice, remarks, fix)


def untraced_idle(stream: Stream, context: Context) -> Claim | None:
    """Claims the idle time of a stream without traced kernels, if there is much of it."""
    host_paced = stream.quantity(HOST_PACED)
    if host_paced is None or context.digests[stream.name].gpu or not stream.is_on_device:
        return None
    steps_s = stream.in_steps_s(stream.without_profiler)
    # A trace of another stream slows this one's launches too, and that idle time is the profiler's.
    measured_s = stream.in_steps_s(stream.times.seconds - stream.without_profiler)
    added_s = estimated_s(stream, context.digests) * stream.step_count
    busy, (waiting, in_model) = _busy_share(stream), _sampled_shares(stream)
    if waiting >= _WAITING_SHARE or (_is_one_phase(stream) and busy is None and in_model < 0.5):
        return None
    within_s = steps_s - (busy or 0.0) * (steps_s + measured_s) - added_s
    least_s = max((HOST_PACED_SHARE if busy is None else IDLE_SHARE) * steps_s, context.least_s())
    if (seconds := min(stream.in_steps_s(host_paced), within_s)) < least_s:
        return None
    # An upper bound predicts nothing.
    return Claim(stream, seconds, within_s=within_s, least_s=least_s, saves=None if busy is None else 1.0)


def idle_time_at_stake(stream: Stream, context: Context) -> tuple[Claim | None, str]:
    """Claims a GPU's idle time, traced or not, for a cause that slows the host by an unknown amount.

    The text that comes with the claim continues a finding's evidence.
    """
    claim = untraced_idle(stream, context)
    for traced in traced_gpus(context):
        if traced.stream is stream and traced.matters(traced.idle_s, LEAST_SHARE):
            claim = traced.idle_claim(traced.idle_s, LEAST_SHARE)
    if not claim:
        return None, ""
    idle = duration((claim.seconds or 0.0) / stream.step_count)
    return replace(claim, least_s=0.0, saves=None), f". It may be why the GPU is idle for {idle} a step"


def _is_one_phase(stream: Stream) -> bool:
    """Whether the clock has too few events in a step to tell launching from a wait at the step's end."""
    seconds = [float(column[stream.is_usual].sum()) for column in stream.times.phases.T]
    return max(seconds) > 0.9 * sum(seconds)


def _busy_share(stream: Stream) -> float | None:
    """Gives the GPU's utilization as NVML reports it, or None if that says nothing about this job."""
    readings = stream.counter("gpu", "utilization_percent")["value"]
    if len(readings) < _LEAST_READINGS:
        return None
    busy = float(np.median(readings)) / 100  # a mean would bill a compile or a stall to the usual step
    # NVML also counts other processes, and collectives that wait for another rank. If the queue is empty
    # after each of several phases, a GPU that is always busy is busy with those.
    return None if busy > 0.99 and not _is_one_phase(stream) else busy


def _sampled_shares(stream: Stream) -> tuple[float, float]:
    """Gives the shares of the stack samples that wait for the GPU, and that are inside the model."""
    samples = stream.stacks.in_rows(stream.is_usual)
    if not samples.seconds:
        return 0.0, 0.0
    stacks = stream.record.stacks
    waits = [stack for stack in samples.blames if stacks[stack][-1].function.rpartition(".")[2] in _WAITS]
    waiting = samples[np.isin(samples.entries["stack"], waits)]
    in_model = samples[samples.have(lambda one: one.work is Work.MODEL)]
    return waiting.seconds / samples.seconds, in_model.seconds / samples.seconds
