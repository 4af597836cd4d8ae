"""A job that waits for ever."""

from collections.abc import Iterator

from ...text import duration
from ..report import Where
from .base import Claim, Context, Finding, Side


def hang(context: Context) -> Iterator[Finding]:
    if (found := context.hang) is None:
        return
    if found.seconds:
        evidence, remarks = f"The job has stood still for {duration(found.seconds)}", found.text
    else:
        evidence, remarks = found.text.removesuffix("."), ""
    whole_s = sum(stream.wall_s for stream in context.all_streams) + (found.seconds or 0.0)
    line = found.where
    yield Finding(
        "hang",
        "The job hangs",
        found.cause.subject,
        Claim(None, found.seconds or 0.0, side=Side.NEITHER, whole_s=whole_s),
        evidence,
        found.cause.advice,
        remarks,
        location=Where(file=line.file, line=line.line, function=line.function) if line else None,
        rank=found.ranks[0] if found.blockage and found.ranks else None,
        is_fatal=True,
    )
