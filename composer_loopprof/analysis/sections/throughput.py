"""Samples, tokens and FLOPs a second, and the share of padding."""

from ...store.schema import GENERATED_TOKENS, WAITING_SLOTS, Header
from ...traces.digest import Digest
from ..peaks import card_of
from ..report import Report, Throughput
from ..run import RunData
from ..streams import Stream


def add_throughput(report: Report, data: RunData) -> None:
    for stream in data.streams:
        flops, peak = flops_per_step(data.digests[stream.name]), peak_flops(stream.record.header)
        usual = stream.without_profiler[stream.is_usual]
        rate = flops / float(usual.mean()) if flops and usual.any() else None
        report["streams"][stream.name]["throughput"] = Throughput(
            samples_per_s=per_second(stream, "samples"),
            tokens_per_s=per_second(stream, "tokens"),
            generated_tokens_per_s=per_second(stream, GENERATED_TOKENS),
            padding_share=_waiting_share(stream) if stream.generates else padding_share(stream),
            flops_per_step=flops,
            flops_per_s=rate,
            mfu=rate / peak if rate and peak else None,
        )


def flops_per_step(digest: Digest) -> float | None:
    model = digest.model
    return model.flops / model.steps if model and model.flops and model.steps else None


def peak_flops(header: Header) -> float | None:
    card = card_of(header.machine.get("gpu"))
    return header.peak_flops or (card.flops_per_s["half"] if card else None)


def per_second(stream: Stream, quantity: str) -> float | None:
    """Gives the rate of a quantity, such as "samples", in the usual steps, or None if it was not counted."""
    amounts = stream.quantity(quantity)
    if amounts is None:
        return None
    rows = stream.is_usual & (amounts > 0)
    seconds = stream.without_profiler[rows].sum()
    return float(amounts[rows].sum() / seconds) if seconds > 0 else None


def _waiting_share(stream: Stream) -> float | None:
    """Gives the share of generation's slots that are padded, as their answer waits for the longest."""
    tokens, waiting = stream.quantity(GENERATED_TOKENS), stream.quantity(WAITING_SLOTS)
    return None if tokens is None or waiting is None else float(waiting.sum() / (tokens + waiting).sum())


def padding_share(stream: Stream, kind: str = "padding") -> float | None:
    """Gives the share of the batches' positions that are "padding", or "excess_padding"."""
    tokens, padding, wanted = map(stream.quantity, ("tokens", "padding", kind))
    if tokens is None or padding is None or wanted is None:
        return None
    positions = tokens.sum() + padding.sum()
    return float(wanted.sum() / positions) if positions else None
