"""Samples and tokens a second, and the share of padding."""

from ..report import Report, Throughput
from ..run import RunData
from ..streams import Stream


def add_throughput(report: Report, data: RunData) -> None:
    for stream in data.streams:
        report["streams"][stream.name]["throughput"] = Throughput(
            samples_per_s=per_second(stream, "samples"),
            tokens_per_s=per_second(stream, "tokens"),
            padding_share=padding_share(stream),
            flops_per_step=None,
            flops_per_s=None,
            mfu=None,
        )


def per_second(stream: Stream, quantity: str) -> float | None:
    """Gives the rate of "samples" or "tokens" in the usual steps, or None if they were not counted."""
    amounts = stream.quantity(quantity)
    if amounts is None:
        return None
    rows = stream.is_usual & (amounts > 0)
    seconds = stream.without_profiler[rows].sum()
    return float(amounts[rows].sum() / seconds) if seconds > 0 else None


def padding_share(stream: Stream, kind: str = "padding") -> float | None:
    """Gives the share of the batches' positions that are "padding", or "excess_padding"."""
    tokens, padding, wanted = map(stream.quantity, ("tokens", "padding", kind))
    if tokens is None or padding is None or wanted is None:
        return None
    positions = tokens.sum() + padding.sum()
    return float(wanted.sum() / positions) if positions else None
