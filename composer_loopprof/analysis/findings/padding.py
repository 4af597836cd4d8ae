"""Batches that are largely padding."""

from collections.abc import Iterator

import numpy as np

from ...phases import PHASES
from ..sections.throughput import padding_share
from .base import Context, Finding

EXCESS_SHARE = 0.25
# Random batches of texts, each padded to its longest, are about half padding. That is no mistake.
PADDING_SHARE = 0.7
_MODEL_PHASES = [PHASES.index(name) for name in ("forward", "loss", "backward")]

SHORTEN = (
    "Pad each batch only to its longest sample (in Transformers: no padding in the tokenizer, and "
    "DataCollatorWithPadding). If shapes must be fixed, pack several samples into each row."
)
GROUP = (
    "Put samples of like length into one batch (in Transformers: group_by_length), or pack several "
    "samples into each row."
)


def padding(context: Context) -> Iterator[Finding]:
    """Finds streams whose model spends much of its time on padding."""
    for stream in context.streams:
        share, excess = padding_share(stream), padding_share(stream, "excess_padding")
        if share is None or excess is None or (excess < EXCESS_SHARE and share < PADDING_SHARE):
            continue
        evidence = f"In {stream.name}, {share:.0%} of the batches' positions are padding"
        if excess >= EXCESS_SHARE:
            evidence += f", and {excess:.0%} lie beyond the batch's longest sample"
        avoidable, advice = (excess, SHORTEN) if excess >= EXCESS_SHARE else (share, GROUP)
        seconds = avoidable * stream.in_steps_s(np.sum([stream.paced[:, at] for at in _MODEL_PHASES], axis=0))
        if context.matters(seconds):
            evidence += ". The model's work on those is estimated from that share"
            yield Finding(
                "padding", "The model works on padding", stream, "padding", seconds, evidence, advice
            )
