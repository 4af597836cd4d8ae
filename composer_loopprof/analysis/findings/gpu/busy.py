"""A GPU that is busy with something that it could do faster, or not at all."""

from collections.abc import Iterator
from dataclasses import replace

from ....text import duration
from ....traces.gpu import GpuDetail
from ...collectives import collective_rows
from ..base import LEAST_SHARE, Context, Finding
from ..merging import OTHER_RANKS
from .lines import with_line
from .traced import Traced, described, traced_gpus

COMMUNICATION_SHARE = 0.1
FP32_SHARE = 0.2
# Compute capabilities: the first with tensor cores, and the first with bf16 and TF32.
_VOLTA, _AMPERE = 7, 8

# How each host turns on bf16, and fp16.
_MIXED_PRECISION = {
    "composer": ('precision="amp_bf16"', 'precision="amp_fp16"'),
    "lightning": ('precision="bf16-mixed"', 'precision="16-mixed"'),
    "transformers": ("bf16=True", "fp16=True"),
    "fastai": ("learn.to_bf16()", "learn.to_fp16()"),
}
_AUTOCAST = ('torch.autocast("cuda", torch.bfloat16)', 'torch.autocast("cuda") and a GradScaler')


def slow_copies(context: Context) -> Iterator[Finding]:
    """Finds pageable or blocking copies between the host and the GPU that no kernel hides."""
    for traced in traced_gpus(context):
        detail = traced.detail
        if not detail or not traced.matters(detail.exposed_copying_s, LEAST_SHARE):
            continue
        source = traced.sources("copies")[0]
        kind = "pageable" if 2 * detail.pageable_s > detail.copying_s else "blocking"
        direction = "from" if 2 * detail.to_host_s > detail.copying_s else "to"
        evidence = (
            f"{kind} copies {direction} the GPU, above all by {described(source)}, keep it from computing "
            f"for {traced.amount(detail.exposed_copying_s)}"
        )
        megabytes = detail.copied_bytes / 1e6 / (traced.digest.steps or 1)
        remarks = (
            f" They move {megabytes:,.1f} MB{' a step' if traced.digest.steps else ''} at "
            f"{detail.copied_bytes / 1e9 / detail.copying_s:.1f} GB/s."
        )
        finding = traced.finding(
            "slow_copies",
            "Copies hold up the GPU",
            detail.exposed_copying_s,
            evidence,
            _copy_advice(traced, kind, direction),
            subject=source.name,
            source=source,
            remarks=remarks if detail.copied_bytes else "",
        )
        yield with_line(finding, traced, source)


def _copy_advice(traced: Traced, kind: str, direction: str) -> str:
    pins = traced.stream.loader.get("pin_memory") if traced.stream else None
    if direction == "from":
        return "Reduce the results on the GPU first, or copy them into pinned memory with non_blocking=True."
    if kind == "blocking":
        return (
            "The memory is pinned already. Copy the next batch on a stream of its own with "
            "non_blocking=True, or send a smaller type, such as uint8, and convert it on the GPU."
        )
    if pins:
        return (
            "The loader has pin_memory=True, but these tensors are not pinned. Give a batch of your own "
            "class a pin_memory() method, and do not change a batch between the loader and the copy."
        )
    facts = "" if pins is None else "The loader has pin_memory=False. "
    return f"{facts}Set pin_memory=True or call tensor.pin_memory(), and copy with non_blocking=True."


def exposed_communication(context: Context) -> Iterator[Finding]:
    """Finds collectives that no computing hides, apart from the wait for a straggler that has been named."""
    for traced in traced_gpus(context):
        detail, straggler_s = traced.detail, traced.claimed_s("straggler")
        exposed_s = detail.own_exposed_communication_s if detail else traced.gpu["exposed_communication_s"]
        # A rank that starts its trace late makes the others wait, as it does in no untraced step.
        seconds = min(exposed_s, traced.whole_s - (traced.working_s - exposed_s)) - straggler_s
        if not traced.matters(seconds, COMMUNICATION_SHARE):
            continue
        evidence = f"the GPU only communicates for {traced.amount(seconds)}"
        evidence += " beyond its wait for a straggler" if straggler_s else ""
        source = next(iter(traced.sources("communication")), None)
        remarks = f" The largest part is {described(source)}." if source else ""
        advice = _communication_advice(source.name if source else "")
        rows = collective_rows(context.collectives.get(traced.stream.name if traced.stream else "", []))
        if rows:
            transfer_s, wait_s = sum(row["transfer_s"] for row in rows), sum(row["wait_s"] for row in rows)
            remarks += (
                f" In the traced steps, transfers take {duration(transfer_s)}, and a rank waits "
                f"{duration(wait_s)} for the others."
            )
            if wait_s > 2 * transfer_s:
                advice = (
                    "The network is not the limit: the ranks come at different times, most of all rank "
                    f"{rows[0]['last_rank']}. Even out their work, as by batching by length or size."
                )
        elif traced.stream:
            advice += f" {OTHER_RANKS}" if traced.stream.name not in context.peers else ""
        else:
            advice += " This rank may only be waiting for another: a folder of all ranks' traces tells."
        subject = source.name if source else "gpu"
        title = "Communication is not hidden"
        yield traced.finding(
            "exposed_communication",
            title,
            seconds,
            evidence,
            advice,
            subject=subject,
            source=source,
            remarks=remarks,
        )


def _communication_advice(collective: str) -> str:
    name = collective.lower().replace("_", "")
    if "broadcast" in name:
        text = "DDP broadcasts the model's buffers in each step: try broadcast_buffers=False."
    elif "allgather" in name or "reducescatter" in name:
        text = "Prefetch the next layer's shards, shard within a node only, or use a larger batch."
    elif "allreduce" in name:
        text = (
            "Accumulate gradients under no_sync(), use a larger batch, or send less with DDP's "
            "bf16_compress_hook."
        )
    else:
        text = "Overlap it with computing (async_op=True), or send less."
    return f"{text} NCCL_DEBUG=INFO shows whether the fastest link is in use."


def full_precision(context: Context) -> Iterator[Finding]:
    """Finds large products and convolutions that leave a GPU's tensor cores unused."""
    for traced in traced_gpus(context):
        detail = traced.detail
        if not detail or (detail.compute_capability or 0) < _VOLTA:
            continue
        if traced.matters(detail.fp32_product_s, FP32_SHARE):
            source = traced.sources("fp32")[0]
            evidence = (
                f"fp32 products and convolutions, above all {described(source)}, run without tensor cores "
                f"for {traced.amount(detail.fp32_product_s)}"
            )
            finding = traced.finding(
                "full_precision",
                "Tensor cores are unused",
                detail.fp32_product_s,
                evidence,
                _precision_advice(traced, detail),
                subject=source.name,
                source=source,
            )
            yield replace(finding, shortens_steps=False)  # it does, but by a part that is not known


def _precision_advice(traced: Traced, detail: GpuDetail) -> str:
    host = traced.stream.record.header.host if traced.stream else ""
    bf16, fp16 = _MIXED_PRECISION.get(host, _AUTOCAST)
    if (detail.compute_capability or 0) < _AMPERE:
        text = f"This GPU is fast only in fp16: use {fp16}."
    else:
        text = f'Use {bf16}, or allow TF32 with torch.set_float32_matmul_precision("high").'
    return f"{text} That saves a part of this time and changes the rounding, so check the loss."
