"""Functions that torch.compile compiles again and again, or has given up on."""

from collections import defaultdict
from collections.abc import Iterator

from ...text import counted, ranges
from ..compiles import Compile, compiles_in
from ..streams import Stream
from .base import Claim, Context, Finding, Side

# A healthy function is compiled again for dynamic shapes, and again for evaluation.
HARMLESS_RECOMPILES = 2
_STEPS_LISTED = 8

SHAPE_ADVICE = (
    "Mark the dimension with torch._dynamo.mark_dynamic, pad batches to a few fixed sizes, or set "
    "drop_last=True if only the last batch differs."
)
VALUE_ADVICE = (
    "Pass a number that changes as a tensor, or move the code that reads it out of the compiled function. "
    'TORCH_LOGS="recompiles" lists every guard that fails.'
)


def recompiles(context: Context) -> Iterator[Finding]:
    """Finds streams that lose time to recompiles, or in which a function has fallen back to eager."""
    compiles = compiles_in(context.streams[0].record) if context.streams else []
    for stream in context.streams:
        functions = _needless([one for one in compiles if one.stream == stream.name], stream)
        seconds = sum(map(_seconds, functions))
        if not functions:
            continue
        worst = max(functions, key=lambda own: (_has_fallen_back(own), _seconds(own)))
        if not _has_fallen_back(worst) and not context.matters(seconds):
            continue
        last = next((one for one in reversed(worst) if one.guard), worst[-1])
        again = [one for one in worst if one.part == "forward"]
        steps = sorted({one.step for one in again or worst})
        listed = ranges(steps[:_STEPS_LISTED]) + " and later ones" * (len(steps) > _STEPS_LISTED)
        evidence = (
            f"In {stream.name}, torch.compile recompiles {last.function} {counted(len(again), 'time')}, at "
            f"step{'s' * (len(steps) > 1)} {listed}"
        )
        if len(functions) > 1:
            evidence += f", and also {counted(len(functions) - 1, 'other function')}"
        remarks = f" The last guard that failed is `{last.guard}`." if last.guard else ""
        if eager := next((one for one in worst if one.part == "eager"), None):
            remarks += (
                f" At step {eager.step} it reached the limit of recompiles, and has fallen back to eager for "
                "any further case. What that costs is not counted here."
            )
        yield Finding(
            "recompiles",
            "torch.compile keeps recompiling",
            last.function,
            Claim(stream, seconds or None, side=Side.NEITHER, saves=None),
            evidence,
            SHAPE_ADVICE if "size" in last.guard or "stride" in last.guard else VALUE_ADVICE,
            remarks.lstrip(),
            location=last.where,
        )


def _needless(compiles: list[Compile], stream: Stream) -> list[list[Compile]]:
    """Gives each function's recompiles: all if they are many, and else those after start-up."""
    by_function = defaultdict(list)
    for one in compiles:
        if one.number:
            by_function[one.frame, one.function].append(one)
    start_up = set(stream.numbers[stream.is_start_up].tolist())
    kept = (
        own
        if _has_fallen_back(own) or len({one.number for one in own}) > HARMLESS_RECOMPILES
        else [one for one in own if one.step not in start_up]
        for own in by_function.values()
    )
    return [own for own in kept if any(one.part in ("forward", "eager") for one in own)]


def _has_fallen_back(compiles: list[Compile]) -> bool:
    return any(one.part == "eager" for one in compiles)


def _seconds(compiles: list[Compile]) -> float:
    return sum(one.seconds for one in compiles)
