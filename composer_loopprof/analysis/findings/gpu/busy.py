"""A GPU that is busy with something that it could do faster, or not at all."""

import math
from collections.abc import Iterator

from ....text import duration
from ...collectives import collective_rows
from ...costs import Cost
from ...report import Fix
from ..base import LEAST_SHARE, Context, Finding, Side
from ..batch_room import or_a_larger_batch
from ..wording import OTHER_RANKS
from .traced import Traced, described, traced_gpus

# Some communication cannot be hidden.
COMMUNICATION_SHARE = 0.1


def slow_copies(context: Context) -> Iterator[Finding]:
    """Finds pageable or blocking copies between the host and the GPU that no kernel hides."""
    for traced in traced_gpus(context):
        detail = traced.detail
        if not traced.matters(detail.exposed_copying_s, LEAST_SHARE):
            continue
        source = traced.sources("copies")[0]
        pins = traced.stream.loader.get("pin_memory") if traced.stream else None
        # Where the trace does not say whether the memory is pinned, the loader does.
        pageable_s = detail.pageable_s + (detail.maybe_pageable_s if pins is False else 0.0)
        kind = "pageable" if 2 * pageable_s > detail.copying_s else "blocking"
        is_pinned = kind == "blocking" and (bool(pins) or 2 * detail.maybe_pageable_s <= detail.copying_s)
        direction = "from" if 2 * detail.to_host_s > detail.copying_s else "to"
        evidence = (
            f"{kind} copies {direction} the GPU, above all by {described(source)}, keep it from computing "
            f"for {traced.amount(detail.exposed_copying_s)}"
        )
        megabytes = detail.copied_bytes / 1e6 / (traced.digest.steps or 1)
        remarks = (
            f"They move {megabytes:,.1f} MB{' a step' if traced.digest.steps else ''} at "
            f"{detail.copied_bytes / 1e9 / detail.copying_s:.1f} GB/s."
        )
        spread = _parts_of_copies(traced, detail.exposed_copying_s)
        claim = traced.claim(
            detail.exposed_copying_s,
            LEAST_SHARE,
            spread=spread,
            side=Side.GPU,
            within_s=math.inf,
            is_one_line=True,
        )
        yield traced.finding(
            "slow_copies",
            "Copies hold up the GPU",
            claim,
            evidence,
            _copy_advice(is_pinned, direction, pins),
            source,
            stands_still=True,
            remarks=remarks if detail.copied_bytes else "",
            fix=Fix(id="pin_memory", value=True)
            if (kind, direction, pins) == ("pageable", "to", False)
            else None,
        )


def _parts_of_copies(traced: Traced, seconds: float) -> dict[Cost, float]:
    """Spreads the seconds over the phases and callbacks that made the copies, where the trace tells those."""
    sources, spread = traced.sources("copies"), {}
    scale = seconds * traced.scale / max(seconds, sum(source.seconds for source in sources))
    for cost in traced.context.parts_of(traced.stream):
        name = f"{cost.name}.{cost.event}" if cost.event else cost.name
        if cost.kind in ("phase", "callback"):
            copying_s = scale * sum(one.seconds for one in sources if name == (one.region or "other"))
            spread[cost] = min(copying_s, cost.total_s)
    return spread


def _copy_advice(is_pinned: bool, direction: str, pins: bool | None) -> str:
    if direction == "from":
        return "Reduce the results on the GPU first, or copy them into pinned memory with non_blocking=True."
    if is_pinned:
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
    """Finds collectives that no computing hides."""
    for traced in traced_gpus(context):
        seconds = traced.communicating_s
        if not traced.matters(seconds, COMMUNICATION_SHARE):
            continue
        evidence = f"the GPU does nothing but communicate for {traced.amount(seconds)}"
        source = next(iter(traced.sources("communication")), None)
        remarks = f"The largest part is {described(source)}." if source else ""
        advice = _communication_advice(source.name if source else "", context)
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
            advice += " This rank may only be waiting for another. To tell, report on all ranks' traces."
        title, claim = (
            "Communication is not hidden",
            traced.claim(seconds, COMMUNICATION_SHARE, side=Side.GPU),
        )
        yield traced.finding(
            "exposed_communication", title, claim, evidence, advice, source, remarks=remarks.lstrip()
        )


def _communication_advice(collective: str, context: Context) -> str:
    name = collective.lower().replace("_", "")
    if "broadcast" in name:
        text = (
            "DDP broadcasts the model's buffers in each step: try forward_sync_buffers=False, which an older "
            "torch calls broadcast_buffers."
        )
    elif "allgather" in name or "reducescatter" in name:
        text = f"Prefetch the next layer's shards or shard within a node only{or_a_larger_batch(context)}."
    elif "allreduce" in name:
        text = (
            "Accumulate gradients under no_sync() or send less with DDP's "
            f"bf16_compress_hook{or_a_larger_batch(context)}."
        )
    else:
        text = "Overlap it with computing (async_op=True), or send less."
    return f"{text} NCCL_DEBUG=INFO shows whether the fastest link is in use."
