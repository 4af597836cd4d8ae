"""A GPU that waits for the host."""

from collections.abc import Iterator

from ....text import duration
from ....traces.call_sites import CallSite
from ....traces.digest import Digest
from ...compiles import compiles_in
from ...report import Fix
from ...streams import Stream
from ..base import LEAST_SHARE, Context, Finding
from ..batch_room import batch_advice
from .traced import Traced, described, traced_gpus

# This is higher than for a known cause, which is the better finding.
IDLE_SHARE = 0.3

CUDA_GRAPHS = Fix(id="compile", value="reduce-overhead")
# By the operator or call that waits.
_WITHOUT_A_SYNC = {
    ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense", "aten::equal", "aten::allclose"): (
        "Keep the value on the GPU: add up loss.detach() and read the sum every few steps, and use "
        "torch.where in place of an `if` on a tensor."
    ),
    ("aten::to", "aten::copy_", "aten::_to_copy"): (
        "Copy with non_blocking=True, from or to pinned memory. Create constants on the GPU, once, and read "
        "results every few steps."
    ),
    ("aten::nonzero", "aten::index", "aten::index_put_", "aten::masked_select", "aten::_unique2"): (
        "That operator waits to learn the size of its result, or to send its indices. Multiply by a mask or "
        "use torch.where, and keep indices on the GPU. In place of a mask for each group, sort once and "
        "split."
    ),
    ("cudaDeviceSynchronize", "hipDeviceSynchronize"): (
        "Remove torch.cuda.synchronize(), and time code with CUDA events."
    ),
    ("cudaFree", "hipFree"): "Remove torch.cuda.empty_cache(), or leave the allocator more free memory.",
}


def host_sync(context: Context) -> Iterator[Finding]:
    """Finds waits for the GPU after which it runs out of work."""
    for traced in traced_gpus(context):
        sources, lost_s = traced.sources("host_sync"), traced.lost_to_syncs_s
        if not sources or not traced.matters(lost_s, LEAST_SHARE):
            continue
        source = sources[0]
        evidence = (
            f"the host waits for the GPU at {described(source)}, and the GPU then runs out of work for "
            f"{traced.amount(lost_s)}"
        )
        others = [described(other) for other in sources[1:3] if other.seconds > source.seconds / 10]
        advice, fix = sync_advice(traced, source)
        yield traced.finding(
            "host_sync",
            "The host waits for the GPU, which then waits for the host",
            traced.idle_claim(lost_s, LEAST_SHARE, traced.share_of_syncs),
            evidence,
            advice,
            source,
            stands_still=True,
            remarks=f"That includes the waits at {' and at '.join(others)}." if others else "",
            fix=fix,
        )


def sync_advice(traced: Traced, source: CallSite) -> tuple[str, Fix | None]:
    host = traced.stream.trainer if traced.stream else ""
    if (host, source.name, source.region) == ("transformers", "aten::is_nonzero", "other"):
        advice = "The Trainer checks each step's loss for NaN: set logging_nan_inf_filter=False."
        return advice, Fix(id="logging_nan_inf_filter", value=False)
    known = (text for names, text in _WITHOUT_A_SYNC.items() if source.name in names)
    return next(known, "Do that less often, or once the step's other work is queued."), None


def gpu_idle(context: Context) -> Iterator[Finding]:
    """Finds a GPU that is idle for much of a step, and tells the main cause that no other finding has."""
    for traced in traced_gpus(context):
        idle_s = traced.idle_s
        if not traced.matters(idle_s, IDLE_SHARE) or traced.digest.is_mostly_start_up:
            continue
        evidence = (
            f"the GPU works for {traced.amount(traced.working_s)}, and is idle for {traced.amount(idle_s)}"
        )
        cause, source = _main_cause(traced)
        remarks, advice = _explained(traced, cause, source)
        if not traced.stream:
            remarks += " Tracing itself slows the host."
        yield traced.finding(
            "gpu_idle",
            "The GPU is idle",
            traced.idle_claim(idle_s, IDLE_SHARE),
            evidence,
            advice,
            source,
            subject="gpu",
            stands_still=cause == "host_code",
            remarks=remarks.lstrip(),
            fix=CUDA_GRAPHS if cause == "launch" else None,
        )


def _main_cause(traced: Traced) -> tuple[str, CallSite | None]:
    """Gives the largest cause that no other finding has named, and its source if one stands out."""
    named = {finding.subject for finding in traced.context.found if finding.stream is traced.stream}
    seconds, sources = {}, {}
    for cause in ("other", "launch", "host_code"):
        known = [one for one in traced.sources(cause) if named & {one.name, one.region}]
        seconds[cause] = traced.idle_causes.get(cause, 0.0) - sum(one.seconds for one in known)
        large = (one for one in traced.sources(cause) if one.seconds >= seconds[cause] / 4)
        sources[cause] = next((one for one in large if one not in known), None)
    cause = max(seconds, key=seconds.__getitem__)
    return cause, sources[cause]


def _explained(traced: Traced, cause: str, source: CallSite | None) -> tuple[str, str]:
    """Gives the remarks and the advice for a cause."""
    if not traced.detail.launches:
        return "", unknown_cause_advice(traced.context)
    launches, steps = traced.detail.launches, traced.digest.steps
    # Tracing stretches this time, so in a run it may exceed the idle time of an untraced step.
    seconds = source.seconds if source else traced.idle_causes[cause]
    time = f"{duration(seconds / steps)} of a traced step" if traced.stream else traced.amount(seconds)
    if cause == "launch":
        return (
            f"The host is the limit: it launches a kernel or a copy {launches // (steps or 1):,} times"
            f"{' a step' if steps else ''}, and each launch keeps the GPU busy for only "
            f"{duration(traced.working_s / launches)}.",
            launch_advice(traced.context, traced.stream, traced.digest),
        )
    if cause == "host_code" and source and source.name.startswith("aten::"):
        return (
            f"For {time}, the host launches nothing, and is inside {described(source)}.",
            "If that operator works on tensors on the CPU, move them to the GPU. Otherwise it prepares "
            "kernels for new shapes: pad the batches to a few fixed sizes.",
        )
    if cause == "host_code":
        return (
            f"For {time}, the host launches nothing, and is busy with "
            f"{described(source) if source else 'other things'}.",
            "Move that work to the loader's workers, a background thread or the GPU, or do it less often.",
        )
    if source:
        is_in_each_step = source.count >= steps > 1
        when = "They come in every step" if is_in_each_step else "They may be start-up, so trace later steps"
        return (
            f"For {time}, the host is inside long calls of {source.name}.",
            f"{when}. If the allocator makes them, keep shapes fixed, or set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        )
    return (
        f"For {time}, work is queued and does not start.",
        "Look for another process on this GPU, and for streams that wait for each other.",
    )


def unknown_cause_advice(context: Context) -> str:
    return (
        "The host does not launch work fast enough. Remove .item(), .cpu() and print from the step, and try "
        f"torch.compile, a fused optimizer or CUDA graphs. {batch_advice(context)}"
    )


def launch_advice(context: Context, stream: Stream | None, digest: Digest) -> str:
    """Says how to launch less, and leaves out what the job does already."""
    names = {row.name for row in digest.operators}
    text = 'Launch less: try torch.compile (mode="reduce-overhead" adds CUDA graphs)'
    if (stream and compiles_in(stream.record)) or any("Torch-Compiled Region" in name for name in names):
        text = 'Launch less: give torch.compile mode="reduce-overhead", which adds CUDA graphs'
    is_fused = any(name.startswith("aten::_fused_") for name in names)
    if not is_fused and (not stream or stream.trains):
        text += ", and fused=True for the optimizer"
    return f"{text}. {batch_advice(context)}"
