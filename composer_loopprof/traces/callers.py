"""Who did it: the operator, line and module around a span of the host."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import chain

from msgspec import Struct

from .assemble import MODEL
from .nesting import Tracks, tracks, with_ancestors
from .repairs import STEP
from .trace_file import Event

FRAME = re.compile(r"(?P<file>[^<].*)\((?P<line>\d{1,9})\): (?P<function>.+)")
# torch cuts the path up to site-packages from a frame's file, so libraries are known only by name.
_FRAMEWORKS = "torch|composer_loopprof|composer|lightning|pytorch_lightning|accelerate|ignite|fastai"
_NOT_THE_USERS = re.compile(rf"(^|[/\\])({_FRAMEWORKS})[/\\]|(^|[/\\])(contextlib|runpy|threading)\.py")
_MODULE = "nn.Module: "
_REGIONS = ("phase", "callback", "marker", "user_annotation")
_KEPT = 5
_NAME_LENGTH = 200


class Source(Struct, array_like=True):
    """What some of the GPU's time is owed to. `frame` and `module` are empty if the trace lacks them."""

    name: str
    frame: str
    module: str
    # The innermost phase, callback, marker or annotation around it.
    region: str
    count: int
    seconds: float


def largest(sources: Iterable[Source]) -> list[Source]:
    """Adds up equal sources, and keeps the largest few."""
    totals: dict[tuple[str, str, str, str], Source] = {}
    for one in sources:
        key = (one.name[:_NAME_LENGTH], one.frame, one.module, one.region)
        total = totals.setdefault(key, Source(*key, 0, 0.0))
        total.count += one.count
        total.seconds += one.seconds
    return sorted(totals.values(), key=lambda total: -total.seconds)[:_KEPT]


class Callers:
    """Finds the spans around those of a trace's host threads."""

    def __init__(self, spans: list[Event]) -> None:
        self._spans = spans

    @cached_property
    def _tracks(self) -> Tracks:
        return tracks(self._spans)

    @cached_property
    def _parents(self) -> dict[int, Event]:
        nested = (pair for track in self._tracks.values() for pair in with_ancestors(track))
        return {id(span): ancestors[-1] for span, ancestors in nested if ancestors}

    def around(self, event: Event) -> list[Event]:
        """Gives the spans of an event's thread that cover its middle nine tenths, innermost first."""
        slack = (event.dur or 0.0) / 20
        start, end = event.start + slack, event.end - slack
        track = self._tracks.get((event.pid, event.tid), [])
        count = bisect_right(track, start, key=lambda span: span.start)
        span, found = track[count - 1] if count else None, []
        while span:
            if end <= span.end:
                found.append(span)
            span = self._parents.get(id(span))
        return found

    def of_call(self, call: Event, microseconds: float) -> Source:
        """Names a CUDA call by the operator that the user called."""
        stack = self.around(call)
        operators = [span.name for span in stack if span.name.startswith("aten::")]
        return _source(operators[-1] if operators else call.name, stack, microseconds)

    def of_collective(self, call: Event, name: str, microseconds: float) -> Source:
        return _source(name, self.around(call), microseconds)

    def of_stretch(self, stretch: Event, microseconds: float) -> Source:
        """Names a stretch of a thread by the innermost span around it."""
        stack = self.around(stretch)
        name = next((span.name for span in stack if not span.name.startswith(STEP)), "")
        # A built-in method's name holds its object's address, which differs from call to call.
        return _source(re.sub(r" at 0x\w+", "", name), stack, microseconds)


def _source(name: str, stack: list[Event], microseconds: float) -> Source:
    frames = [span.name for span in stack if span.cat == "python_function"]
    operator = next((span for span in stack if span.name.startswith("aten::")), None)
    if operator and not frames:  # before torch 1.11, an operator had its stack as an argument
        frames = str(operator.arguments().get("Call stack", "")).split(";")
    users = (frame for frame in frames if FRAME.fullmatch(frame) and not _NOT_THE_USERS.search(frame))
    modules = chain(
        (span.name for span in stack if span.cat == "module" and span.name != MODEL),
        (frame.removeprefix(_MODULE) for frame in frames if frame.startswith(_MODULE)),
    )
    regions = (s.name for s in stack if s.cat in _REGIONS and s.name != name and not s.name.startswith(STEP))
    return Source(name, next(users, ""), next(modules, ""), next(regions, ""), 1, microseconds / 1e6)
