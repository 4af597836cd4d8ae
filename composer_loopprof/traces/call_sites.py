"""Naming what the GPU's time is owed to: the operator, line, module and region of a call."""

import re
from collections.abc import Iterable

from msgspec import Struct

from .intervals import Interval
from .node import FRAME, OUTSIDE_THE_MODEL, Node
from .repairs import STEP
from .trace_file import Thread
from .tree import Tree

_REGIONS = ("phase", "callback", "marker", "user_annotation")
_KEPT = 5
_NAME_LENGTH = 200


class CallSite(Struct, array_like=True):
    """What some of the GPU's time is owed to. `frame` and `module` are empty if the trace lacks them."""

    name: str
    frame: str
    module: str
    # The innermost phase, callback, marker or annotation around it.
    region: str
    count: int
    seconds: float


def largest(sources: Iterable[CallSite]) -> list[CallSite]:
    """Adds up equal sources, and keeps the largest few."""
    totals: dict[tuple[str, str, str, str], CallSite] = {}
    for one in sources:
        key = (one.name[:_NAME_LENGTH], one.frame, one.module, one.region)
        total = totals.setdefault(key, CallSite(*key, 0, 0.0))
        total.count += one.count
        total.seconds += one.seconds
    return sorted(totals.values(), key=lambda total: -total.seconds)[:_KEPT]


def of_call(tree: Tree, call: Node, microseconds: float, name: str = "") -> CallSite:
    """Describes a CUDA call. By default, its name is that of the operator that the user called."""
    inside = _inside(tree, call.thread, (call.start, call.end))
    operators = [operator.name for operator in inside.operators() if operator.name.startswith("aten::")]
    return _source(name or (operators[-1] if operators else call.name), inside, microseconds)


def of_stretch(tree: Tree, thread: Thread, interval: Interval, microseconds: float) -> CallSite:
    """Names a stretch of a thread by the innermost span around it."""
    stretch = _inside(tree, thread, interval)
    name = next((span.name for span in stretch.around() if span.name and not span.name.startswith(STEP)), "")
    if (frame := FRAME.fullmatch(name)) and name != stretch.line:  # a library's function
        name = f"{frame['function']} ({frame['file']}:{frame['line']})"
    # A built-in method's name holds its object's address, which differs from call to call.
    return _source(re.sub(r" at 0x\w+", "", name), stretch, microseconds)


def _inside(tree: Tree, thread: Thread, interval: Interval) -> Node:
    node = tree.during(thread, *interval)
    # Backward goes through every module, so one cause in it would be split into many small sources.
    node.scope = OUTSIDE_THE_MODEL
    return node


def _source(name: str, node: Node, microseconds: float) -> CallSite:
    regions = (span.name for span in node.around() if span.cat in _REGIONS)
    region = next((one for one in regions if one != name and not one.startswith(STEP)), "")
    return CallSite(name, node.line, node.module, region, 1, microseconds / 1e6)
