"""A GPU that waits for the host."""

from collections.abc import Iterator

from ...text import duration
from .base import Context, Finding

IDLE_SHARE = 0.3

TITLE = "The GPU is idle"
ADVICE = (
    "The host does not launch work fast enough. Use larger batches, remove .item(), .cpu() and print from "
    "the step, and try torch.compile, a fused optimizer or CUDA graphs."
)


def gpu_idle(context: Context) -> Iterator[Finding]:
    """Finds streams whose GPU is idle for longer than earlier findings explain.

    Tracing slows the host, so the GPU's work in a traced step is set against an untraced step.
    """
    for stream in context.streams:
        digest = context.digests[stream.name]
        if not digest.gpu or not digest.steps:
            continue
        busy, step = (digest.gpu["busy_s"] + digest.gpu["copy_s"]) / digest.steps, stream.usual_step_s
        unexplained_s = stream.in_steps_s(stream.without_profiler) - context.explained_s(stream)
        idle = min(step, unexplained_s / stream.step_count) - busy
        if idle >= IDLE_SHARE * step and context.matters(idle * stream.step_count):
            evidence = (
                f"In {stream.name}, the GPU works for {duration(busy)} of a {duration(step)} step, and no "
                f"other finding explains {duration(idle)} of the rest"
            )
            yield Finding("gpu_idle", TITLE, stream, "gpu", idle * stream.step_count, evidence, ADVICE)


def gpu_idle_in_trace(context: Context) -> Iterator[Finding]:
    """Finds an idle GPU in a trace file, which has no untraced steps to go by."""
    if not context.trace or not context.trace.gpu:
        return
    gpu = context.trace.gpu
    idle, whole = gpu["idle_s"], gpu["busy_s"] + gpu["copy_s"] + gpu["idle_s"]
    if idle > IDLE_SHARE * whole:
        evidence = (
            f"The GPU is idle for {idle / whole:.0%} of the trace, and its kernels take "
            f"{duration(gpu['kernel_s'] / gpu['kernels'])} on average. Tracing itself slows the host"
        )
        yield Finding("gpu_idle", TITLE, None, "gpu", idle, evidence, ADVICE)
