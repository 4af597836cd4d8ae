"""Batches that are largely padding."""

from collections.abc import Iterator

from ...text import duration
from ..sections.throughput import padding_share
from .base import Claim, Context, Finding, Side

EXCESS_SHARE = 0.25
# Random batches of texts, each padded to its longest, are about half padding. That is no mistake.
PADDING_SHARE = 0.7
_MODEL_PHASES = ("forward", "loss", "backward")

SHORTEN = "Pad each batch only to its longest sample{}. For fixed shapes, pack several samples into each row."
GROUP = "Put samples of like length into one batch{}, or pack several samples into each row."
_IN_TRANSFORMERS = {
    SHORTEN: " (no padding in the tokenizer, and DataCollatorWithPadding)",
    GROUP: " (group_by_length)",
}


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
        advice = advice.format(_IN_TRANSFORMERS[advice] if stream.trainer == "transformers" else "")
        parts = [
            one for one in context.parts_of(stream) if one.kind == "phase" and one.phase in _MODEL_PHASES
        ]
        spread = {part: avoidable * stream.in_steps_s(part.seconds) for part in parts}
        side = Side.GPU if stream.is_on_device else Side.HOST
        claim = Claim(
            stream, sum(spread.values()), None, spread, side, share=avoidable, least_s=context.least_s()
        )
        each_s = sum(spread.values()) / stream.step_count
        evidence += f". The model spends an estimated {duration(each_s)} a step on those"
        yield Finding("padding", "The model works on padding", "padding", claim, evidence, advice)
