"""What to change about `generate`, and which of the other rules' findings do not hold for it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...phases import DECODING
from ...store.schema import BY_HAND, RECOMPUTED_SHARE, STATIC_CACHE
from ...text import counted, duration
from ..report import Fix
from .base import Claim, Context, Finding, SampledLine, Side

# A call takes as long as its longest answer, and its loop must run small operators and wait for each token.
_IN_ITS_NATURE = ("slow_eval", "stalls", "slowdown", "small_operators", "host_sync")

CACHE_ADVICE = (
    "Call generate() with use_cache=True. If the model's config turns the cache off for gradient "
    "checkpointing, only training needs that. The cache takes memory."
)
LARGER_BATCH = "generate for more prompts in each call, or use an engine such as vLLM"
LAUNCH_ADVICE = (
    'Give generate() cache_implementation="static", with which Transformers compiles the decoder into CUDA '
    f"graphs, and pad the prompts to a few fixed lengths. Or {LARGER_BATCH}."
)
OWN_CACHE_ADVICE = "Keep each layer's keys and values, and give the model only the newest token."
OWN_LAUNCH_ADVICE = (
    'Keep the keys and values in tensors of a fixed size, and compile the step with mode="reduce-overhead", '
    f"which adds CUDA graphs. Or {LARGER_BATCH}."
)


def missing_cache(context: Context) -> Iterator[Finding]:
    """Finds generation that runs the model over the whole text again for each token."""
    for stream in context.streams:
        shares = stream.quantity(RECOMPUTED_SHARE)
        decoding = next((one for one in stream.calls("marker") if one.label.name == DECODING), None)
        if shares is None or decoding is None:
            continue
        seconds = stream.per_row(decoding)
        if not context.matters(at_stake_s := stream.in_steps_s(seconds * shares)):
            continue
        calls = np.count_nonzero(shares)
        evidence = (
            f"In {stream.name}, {counted(calls, 'call')} of {stream.step_count:,} had no cache, so the model "
            f"reads the whole text again for each token. That is up to {duration(at_stake_s / calls)} a call"
        )
        # One run cannot tell the gain: a small model takes about as long for many positions as for one.
        claim = Claim(stream, at_stake_s, side=Side.EITHER, saves=None, least_s=context.least_s())
        samples = stream.stacks.in_rows(shares > 0).in_phase("forward")
        line = next((line for line in samples.lines() if line.is_users), None)
        is_by_hand = stream.quantity(BY_HAND) is not None
        yield Finding(
            "recomputation",
            "Generation has no cache",
            "cache",
            claim,
            evidence,
            OWN_CACHE_ADVICE if is_by_hand else CACHE_ADVICE,
            fix=None if is_by_hand else Fix(id="use_cache", value=True),
            sampled=SampledLine(line, line.seconds / samples.seconds) if line else None,
        )


def fitted_to_generation(finding: Finding) -> Finding | None:
    """Gives a finding as it holds in the stream `generate`, or None. Those of other streams stay."""
    stream, part = finding.stream, finding.claim.part
    if stream is None or not stream.generates or (part and part.phase != "forward"):
        return finding
    if finding.kind in _IN_ITS_NATURE:
        return None
    if finding.kind != "gpu_idle":
        return finding
    advice, fix = LAUNCH_ADVICE, None
    if stream.quantity(BY_HAND) is not None:
        advice = OWN_LAUNCH_ADVICE
    elif stream.quantity(STATIC_CACHE) is not None:
        advice = f"To give each launch more work, {LARGER_BATCH}."
    else:
        fix = Fix(id="cache_implementation", value="static")
    title, claim = "Decoding is bound by launches", replace(finding.claim, saves=None)
    return replace(finding, title=title, subject=DECODING, claim=claim, advice=advice, fix=fix)
