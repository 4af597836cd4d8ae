"""Lines at which torch.compile ends its graph and goes back to Python."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from ...store.schema import GRAPH_BREAK
from ...text import counted, line_name
from ..report import Where
from .base import Claim, Context, Finding
from .gpu.untraced import idle_time_at_stake

_OTHERS_LISTED = 3
# By words of torch's reason, which differs between its versions.
_CURES = {
    r"item|tolist|jump|data.dependent": (
        "Keep the value in a tensor: use torch.where or torch.cond in place of an `if`, and read values "
        "outside the compiled function."
    ),
    r"dynamic.shape": "Keep shapes independent of the data: multiply by a mask, or use torch.where.",
}
_ANY_CURE = "Move that call out of the compiled function, or replace it with torch's operators."


def graph_breaks(context: Context) -> Iterator[Finding]:
    """Finds streams whose compiled code has graph breaks. One run cannot tell what they cost."""
    for stream in context.streams:
        events = (event.details for event in stream.record.events if event.kind == GRAPH_BREAK)
        reasons = {tuple(one["place"]): one["reason"] for one in events if one["stream"] == stream.name}
        if not reasons:
            continue
        (file, line, function), reason = next(iter(reasons.items()))
        first = line_name(PurePath(file).name, line, function)
        others = [f"{PurePath(place[0]).name}:{place[1]}" for place in reasons][1:]
        evidence = f"In {stream.name}, torch.compile ends its graph at {first} (`{reason}`)"
        if others:
            listed = ", ".join(others[:_OTHERS_LISTED]) + ", ..." * (len(others) > _OTHERS_LISTED)
            evidence += f", and at {counted(len(others), 'other line')} ({listed})"
        claim, idle = idle_time_at_stake(stream, context)
        cure = next((text for words, text in _CURES.items() if re.search(words, reason, re.I)), _ANY_CURE)
        yield Finding(
            "graph_breaks",
            "The compiled graph breaks",
            function,
            claim or Claim(stream, None),
            evidence + idle,
            f"{cure} torch.compile(..., fullgraph=True) raises at each break that is left.",
            "Nothing is fused across a break, and no CUDA graph spans one. One run cannot tell the cost.",
            location=Where(file=file, line=line, function=function),
        )
