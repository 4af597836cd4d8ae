"""A GPU that waits for the host."""

from collections.abc import Iterator

from ....store.schema import COUNTERS
from ....text import duration
from ....traces.callers import Source
from ..base import LEAST_SHARE, Context, Finding
from .lines import with_line
from .traced import Traced, described, traced_gpus

IDLE_SHARE = 0.3
# With less of the memory in use, a batch of one and a half times the size fits.
ROOM_FOR_A_LARGER_BATCH = 0.6

FEWER_LAUNCHES = (
    'Launch less: try torch.compile (mode="reduce-overhead" adds CUDA graphs), and fused=True for the '
    "optimizer."
)
UNKNOWN_CAUSE = (
    "The host does not launch work fast enough. Use larger batches, remove .item(), .cpu() and print from "
    "the step, and try torch.compile, a fused optimizer or CUDA graphs."
)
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
        "The host must learn the result's size, or send the indices. Multiply by a mask or use torch.where, "
        "and keep indices on the GPU."
    ),
    ("cudaDeviceSynchronize", "hipDeviceSynchronize"): (
        "Remove torch.cuda.synchronize(), and time code with CUDA events."
    ),
    ("cudaFree", "hipFree"): "Remove torch.cuda.empty_cache(), or leave the allocator more free memory.",
}


def host_sync(context: Context) -> Iterator[Finding]:
    """Finds waits for the GPU after which it runs out of work."""
    for traced in traced_gpus(context):
        causes, sources = traced.idle_causes, traced.sources("host_sync")
        if not sources:
            continue
        # Tracing slows the host and so stretches the idle time. Each cause shrinks back alike.
        traced_s = sum(causes.values()) - causes["data"]
        lost_s = causes["host_sync"] * min(1.0, traced.unexplained_idle_s / max(traced_s, 1e-9))
        if not traced.matters(lost_s, LEAST_SHARE):
            continue
        source = sources[0]
        evidence = (
            f"the host waits for the GPU at {described(source)}, and the GPU then runs out of work for "
            f"{traced.amount(lost_s)}"
        )
        others = [described(other) for other in sources[1:3] if other.seconds > source.seconds / 10]
        finding = traced.finding(
            "host_sync",
            "The host waits for the GPU, which then waits for the host",
            lost_s,
            evidence,
            _sync_advice(traced, source),
            subject=source.name,
            source=source,
            remarks=f" That includes the waits at {' and at '.join(others)}." if others else "",
        )
        yield with_line(finding, traced, source)


def _sync_advice(traced: Traced, source: Source) -> str:
    host = traced.stream.record.header.host if traced.stream else ""
    if (host, source.name, source.region) == ("transformers", "aten::is_nonzero", "other"):
        return "The Trainer checks each step's loss for NaN: set logging_nan_inf_filter=False."
    known = (text for names, text in _WITHOUT_A_SYNC.items() if source.name in names)
    return next(known, "Do that less often, or once the step's other work is queued.")


def gpu_idle(context: Context) -> Iterator[Finding]:
    """Finds a GPU that is idle for longer than earlier findings explain, and tells its main cause."""
    for traced in traced_gpus(context):
        idle_s = traced.unexplained_idle_s
        if not traced.matters(idle_s, IDLE_SHARE) or traced.digest.is_mostly_start_up:
            continue
        evidence = (
            f"the GPU works for {traced.amount(traced.working_s)}, and is idle for {traced.amount(idle_s)}"
        )
        if idle_s < 0.95 * (traced.whole_s - traced.working_s):
            evidence += " beyond what other findings explain"
        cause, source = _main_cause(traced)
        remarks, advice = _explained(traced, cause, source)
        if not traced.stream:
            remarks += " Tracing itself slows the host."
        finding = traced.finding(
            "gpu_idle", "The GPU is idle", idle_s, evidence, advice, source=source, remarks=remarks
        )
        yield with_line(finding, traced, source) if cause == "host_code" else finding


def _main_cause(traced: Traced) -> tuple[str, Source | None]:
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


def _explained(traced: Traced, cause: str, source: Source | None) -> tuple[str, str]:
    """Gives the remarks and the advice for a cause."""
    if not traced.detail or not traced.detail.launches:
        return "", UNKNOWN_CAUSE
    launches, steps = traced.detail.launches, traced.digest.steps
    time = traced.amount(source.seconds if source else traced.idle_causes[cause])
    if cause == "launch":
        return (
            f" The host is the limit: it launches work {launches // (steps or 1):,} times"
            f"{' a step' if steps else ''}, for only {duration(traced.working_s / launches)} each.",
            f"{FEWER_LAUNCHES} {_batch_advice(traced)}",
        )
    if cause == "host_code":
        return (
            f" For {time} the host launches nothing, and is busy with "
            f"{described(source) if source else 'other things'}.",
            "Move that work to the loader's workers, a background thread or the GPU, or do it less often. "
            "Faster kernels will not help.",
        )
    if source:
        return (
            f" For {time} the host is inside {source.name}.",
            "Long CUDA calls belong to start-up, so trace later steps. If cudaMalloc or cudaFree stay, keep "
            "shapes fixed, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        )
    return (
        f" For {time} work is queued and does not start.",
        "Look for another process on this GPU, and for streams that wait for each other.",
    )


def _batch_advice(traced: Traced) -> str:
    share = _memory_share(traced)
    if share is None:
        return "If memory allows, a larger batch gives each launch more work."
    used = f"{share:.0%}" if share >= 0.01 else "under 1%"
    if share < ROOM_FOR_A_LARGER_BATCH:
        return f"Or use a larger batch: the job holds {used} of the GPU's memory."
    return f"There is little room for a larger batch: the job holds {used} of the GPU's memory."


def _memory_share(traced: Traced) -> float | None:
    """The most of the GPU's memory that torch had reserved."""
    if traced.stream:
        record = traced.stream.record
        is_reserved = record.samples["counter"] == COUNTERS.index(("memory/cuda", "reserved_gb"))
        if is_reserved.any() and (total_gb := record.header.machine.get("gpu_memory_gb")):
            return float(record.samples["value"][is_reserved].max() / total_gb)
    return traced.detail.memory_share if traced.detail else None
