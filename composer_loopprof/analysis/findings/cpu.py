"""A loop, or its workers, that cannot get the CPU that they ask for."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...text import counted
from ..cpu import CpuUse
from ..patterns import LONG_RUN_S
from ..report import Fix
from ..streams import Stream
from .base import LEAST_S, Claim, Context, Finding, Side

STARVED_SHARE = 0.2
# Other programs come and go, so a short run must lose more to them.
BRIEFLY_SHARED_SHARE = 0.6
LEAST_LOST_S = 0.5
# Threads that take less of a core, as the profiler's own do, starve nothing.
_IN_USE = 0.08

TITLE = "The job does not get the CPU that it asks for"


@dataclass(frozen=True)
class _Reason:
    subject: str
    evidence: str
    advice: str
    fix: Fix | None = None


def cpu_limited(context: Context) -> Iterator[Finding]:
    """Finds a job that its own settings starve: its threads, its quota or its affinity.

    That slows every part, so this takes its share from the other findings.
    """
    for stream, use in _largest_stream(context):
        if reason := _own_setting(stream, use):
            share = lost_share(stream, use, waits_for_threads=reason.subject == "threads")
            if share >= STARVED_SHARE and share * stream.steady_s >= LEAST_LOST_S:
                spread = {cost: share * cost.total_s for cost in context.parts_of(stream)}
                yield _finding(Claim(stream, share * stream.steady_s, None, spread, share=share), use, reason)


def cpu_shared(context: Context) -> Iterator[Finding]:
    """Finds a job that competes for its cores, with its own workers or with other processes.

    A slow line stays slow on a free machine, so this claims only the wait in what other findings leave.
    """
    for stream, use in _largest_stream(context):
        if any(cpu_limited(context)):
            continue
        share, reason = lost_share(stream, use), _competition(stream, use)
        least = STARVED_SHARE if context.run_s >= LONG_RUN_S else BRIEFLY_SHARED_SHARE
        if reason and share >= least and share * stream.steady_s >= LEAST_LOST_S:
            claim = Claim(stream, share * stream.steady_s, side=Side.EITHER, share=share, least_s=LEAST_S)
            yield _finding(claim, use, reason)


def _finding(claim: Claim, use: CpuUse, reason: _Reason) -> Finding:
    assert claim.stream
    evidence = f"{_symptom(claim.stream, use)} {reason.evidence}"
    return Finding("cpu_starved", TITLE, reason.subject, claim, evidence, reason.advice, fix=reason.fix)


def lost_share(stream: Stream, use: CpuUse, waits_for_threads: bool = False) -> float:
    """The share of a stream's time that waiting for a core took. Workers count as far as the loop waited."""
    data_share = float(stream.host.phase("data").sum()) / stream.wall_s if use.workers.asked else 0.0
    # Newer kernels do not count a throttled thread as waiting.
    loop = max(use.loop.waiting, min(use.throttled / use.cores, 1 - use.loop.running))
    if waits_for_threads:  # the loop sleeps until the last of them has had its turn
        loop = max(loop, min(use.threads.waiting, 1 - use.loop.running - data_share))
    # `input_bound` speaks for workers that are confined to a few cores.
    return min(0.95, loop + (0.0 if use.worker_cores else data_share * use.workers.refused_share))


def _largest_stream(context: Context) -> Iterator[tuple[Stream, CpuUse]]:
    """Streams share the machine, so one finding speaks for all."""
    for stream in sorted(context.streams, key=lambda stream: -stream.steady_s)[:1]:
        if use := context.cpu_use(stream):
            yield stream, use


def _symptom(stream: Stream, use: CpuUse) -> str:
    text = f"In {stream.name}, the loop runs for {use.loop.running:.0%} of the time and waits for a core for "
    text += f"{use.loop.waiting:.0%} of it"
    if use.workers.refused_share >= STARVED_SHARE:
        text += f", and its workers get {1 - use.workers.refused_share:.0%} of the CPU that they ask for"
    return f"{text}."


def _own_setting(stream: Stream, use: CpuUse) -> _Reason | None:
    cores = stream.cores
    if use.torch_threads > cores and use.threads.running >= _IN_USE:
        threads = max(1, cores - stream.loader.get("num_workers", 0))
        return _Reason(
            "threads",
            f"torch uses {use.torch_threads} threads, and this rank has {counted(cores, 'core')}",
            f"Call torch.set_num_threads({threads}), or set "
            "OMP_NUM_THREADS. By default torch uses all the node's cores, whatever its quota or other ranks.",
            Fix(id="num_threads", value=threads),
        )
    if use.quota and use.throttled >= 0.1:
        return _Reason(
            "quota",
            f"Its container is throttled at its quota of {use.quota:g} CPU{'s' * (use.quota != 1)}",
            "Raise the container's CPU limit (docker run --cpus; in Kubernetes, resources.limits.cpu), or "
            "use fewer workers and threads.",
        )
    if use.cores < use.node_cores and use.own >= 0.7 * use.cores:
        return _Reason(
            "affinity",
            f"Its threads and workers are confined to {use.cores} of the node's {use.node_cores} cores",
            "Give it more cores: look at taskset, numactl, docker run --cpuset-cpus and Slurm's "
            "--cpus-per-task. A library may also have called sched_setaffinity, which workers inherit.",
        )
    return None


def _competition(stream: Stream, use: CpuUse) -> _Reason | None:
    allowed = counted(use.cores, "core")
    if use.cores < use.node_cores:
        allowed += f", of the node's {use.node_cores},"
    if use.others > use.own:
        advice = (
            "Look with top for what else runs on this node, and stop it or give the job cores of its own."
        )
        if stream.record.header.machine.get("local_world_size", 1) > 1:
            advice += " The node's other ranks and their workers count too: use fewer workers and threads."
        evidence = (
            f"Other processes take {min(1, use.others / use.cores):.0%} of the {allowed} that it may use"
        )
        return _Reason("other processes", evidence, advice)
    workers = stream.loader.get("num_workers", 0)
    if workers and use.workers.asked > use.threads.asked and not use.worker_cores:
        advice = f"Use fewer workers than {workers}, or make each sample cheaper."
        if use.workers.asked > 1.5 * workers:
            advice = (
                "A library starts threads in each worker. Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, "
                "and call cv2.setNumThreads(0) if you use OpenCV."
            )
        evidence = (
            f"The workers ask for {use.workers.asked:.1f} cores, and the job has {counted(use.cores, 'core')}"
        )
        return _Reason("workers", evidence, advice)
    if use.threads.running >= _IN_USE:
        evidence = (
            f"The process's other threads ask for {use.threads.asked:.1f} cores, and it has {use.cores}"
        )
        advice = "Use fewer threads: look at thread pools, OMP_NUM_THREADS and TOKENIZERS_PARALLELISM."
        threads = max(1, stream.cores - workers)
        fix = Fix(id="num_threads", value=threads) if use.torch_threads > threads else None
        return _Reason("threads", evidence, advice, fix)
    return None
