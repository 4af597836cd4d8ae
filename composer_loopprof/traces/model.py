"""What a trace says of the model: each module's time, forward and backward, and the FLOPs."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct, field

from .assemble import MODEL, MODULES
from .device_work import DeviceWork
from .flops import FORMULAS, flops_of
from .nesting import Parents, Tracks, parents_in, tracks
from .trace_file import Event, Trace

_NODE = "autograd::engine::evaluate_function: "
_MOST_OPERATORS = 100


class ModuleWork(Struct):
    """All calls of a module, with its children."""

    name: str
    type: str
    forward_s: float = 0.0
    backward_s: float = 0.0
    flops: float = 0.0


class Rate(Struct):
    """The calls of one operator with inputs of one shape, that the trace has a time for."""

    name: str
    shapes: str
    count: int = 0
    flops: float = 0.0
    seconds: float = 0.0


class ModelWork(Struct):
    """Times are the GPU's if the trace has kernels."""

    steps: int = 0
    modules: list[ModuleWork] = []
    flops: float = 0.0  # without what activation checkpointing computes again
    rates: list[Rate] = []
    operators_s: float = 0.0
    counted_s: float = 0.0  # the part of that in operators with a formula


def add_models(parts: list[ModelWork]) -> ModelWork:
    modules: dict[str, ModuleWork] = {}
    rates: dict[tuple[str, str], Rate] = {}
    total = ModelWork()
    for part in parts:
        _add(total, part, "steps", "flops", "operators_s", "counted_s")
        for one in part.modules:
            module = modules.setdefault(one.name, ModuleWork(one.name, one.type))
            _add(module, one, "forward_s", "backward_s", "flops")
        for rate in part.rates:
            summed = rates.setdefault((rate.name, rate.shapes), Rate(rate.name, rate.shapes))
            _add(summed, rate, "count", "flops", "seconds")
    total.modules, total.rates = list(modules.values()), _longest(list(rates.values()))
    return total


def _add(total: Any, part: Any, *fields: str) -> None:
    for name in fields:
        setattr(total, name, getattr(total, name) + getattr(part, name))


def _longest(rates: list[Rate]) -> list[Rate]:
    return sorted(rates, key=lambda rate: -rate.seconds)[:_MOST_OPERATORS]


def describe_model(
    trace: Trace,
    operators: Tracks,
    parents: Parents,
    spans: list[Event],
    steps: list[Event],
    work: DeviceWork,
) -> ModelWork:
    modules = [span for span in spans if span.cat == "module"]
    walk = _Walk(trace, {module.name for module in modules}, work)
    by_thread = tracks(chain(modules, *operators.values())) if modules else operators
    # The training thread comes first: on a GPU, another thread runs the backward pass of what it recorded.
    training = (steps[0].pid, steps[0].tid) if steps else None
    for thread in sorted(by_thread, key=lambda thread: thread != training):
        track = by_thread[thread]
        walk.follow(track, parents_in(track) if modules else parents[thread])
    return walk.result(len(steps))


@dataclass(frozen=True)
class _Scope:
    """Whose work an event is."""

    modules: frozenset[str] = frozenset()
    is_backward: bool = False
    is_recomputed: bool = False  # a module's forward inside the backward pass


@dataclass
class _Counted:
    """One call of an operator that has a formula."""

    name: str
    flops: int
    shapes: str
    scope: _Scope
    seconds: float


class _Sequence(Struct, gc=False):
    number: int = field(default=-1, name="Sequence number")


_decode_sequence = msgspec.json.Decoder(_Sequence).decode


def _sequence_number(event: Event) -> int:
    try:
        return _decode_sequence(event.args).number
    except msgspec.ValidationError:
        return -1


def _node_number(track: list[Event], index: int) -> int:
    """Reads it from the node's own span. The one around that lacks it if a hook ran first."""
    around = track[index]
    for inner in map(track.__getitem__, range(index + 1, len(track))):
        if inner.start >= around.end:
            break
        if around.name == _NODE + inner.name:
            return _sequence_number(inner)
    return _sequence_number(around)


class _Graph:
    """The modules in which one thread made autograd's nodes. A node has its forward operator's number."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._modules: list[frozenset[str]] = []

    def add(self, number: int, modules: frozenset[str]) -> None:
        if number >= (self._numbers[-1] if self._numbers else 0):
            self._numbers.append(number)
            self._modules.append(modules)

    def modules_of(self, number: int) -> frozenset[str]:
        """Operators that make no node repeat a number, and one may make several: the last before counts."""
        index = bisect_right(self._numbers, number) - 1
        return self._modules[index] if index >= 0 else frozenset()


class _Walk:
    """Goes through each thread's events, and charges their time and FLOPs to the modules around them."""

    def __init__(self, trace: Trace, called: set[str], work: DeviceWork) -> None:
        types = trace.header.get(MODULES)
        self._types: dict[str, str] = types if isinstance(types, dict) else {}
        self._called = called
        self._on_gpu = bool(work.kernels)
        self._device_s: defaultdict[int, float] = defaultdict(float)  # by launch
        collectives = set(map(id, work.collectives))
        for event in work.all:
            if id(event) not in collectives and (launch := work.launch_of(event)):
                self._device_s[id(launch)] += (event.dur or 0.0) / 1e6
        self._seconds: defaultdict[_Scope, float] = defaultdict(float)
        self._counted: list[_Counted] = []
        self._operators_s = 0.0
        self._training_graph: _Graph | None = None

    def follow(self, track: list[Event], parents: list[int | None]) -> None:
        scopes = self._scopes(track, parents) if self._types else [_Scope()] * len(track)
        # For each event, the counted call that it is in, and whether it is in an operator.
        calls: list[_Counted | None] = [None] * len(track)
        is_in_operator = [False] * len(track)
        for index, (event, parent) in enumerate(zip(track, parents, strict=True)):
            if parent is not None:
                calls[index], is_in_operator[index] = calls[parent], is_in_operator[parent]
            if event.name in FORMULAS:
                calls[index] = self._count(event, scopes[index], calls[index])
            if self._on_gpu:
                if seconds := self._device_s.get(id(event)):
                    self._operators_s += seconds
                    self._seconds[scopes[index]] += seconds
                    if call := calls[index]:
                        call.seconds += seconds
            elif not is_in_operator[index] and event.name.startswith("aten::"):
                self._operators_s += (event.dur or 0.0) / 1e6
                is_in_operator[index] = True

    def _scopes(self, track: list[Event], parents: list[int | None]) -> list[_Scope]:
        """Says whose work each event is. On a CPU, it also charges the time of each module and node."""
        graph, latest_node, nobodys = _Graph(), frozenset[str](), _Scope()
        training_graph = self._training_graph = self._training_graph or graph
        scopes: list[_Scope] = []
        for index, (event, parent) in enumerate(zip(track, parents, strict=True)):
            scope = outer = nobodys if parent is None else scopes[parent]
            if event.cat == "module":
                modules = outer.modules | self._holders(event.name, outer)
                if outer.is_backward and not outer.is_recomputed:  # not the node that asked for it
                    modules = self._holders(event.name, nobodys)
                scope = _Scope(modules, outer.is_backward, is_recomputed=outer.is_backward)
            elif event.name.startswith(_NODE):
                # A node without a number adds up the gradient that the one before it gave. One inside
                # another is of a graph that checkpointing has just made again, on this thread.
                if (number := _node_number(track, index)) >= 0:
                    latest_node = (graph if outer.is_backward else training_graph).modules_of(number)
                scope = _Scope(latest_node, is_backward=True)
            elif event.cat == "cpu_op" and outer.is_backward == outer.is_recomputed:
                graph.add(_sequence_number(event), outer.modules)
            if scope is not outer and not self._on_gpu:
                self._seconds[outer] -= (event.dur or 0.0) / 1e6
                self._seconds[scope] += (event.dur or 0.0) / 1e6
            scopes.append(scope)
        return scopes

    def _holders(self, name: str, outer: _Scope) -> frozenset[str]:
        """Gives a module, and those that hold it. A shared one counts for its caller, not for its owner."""
        name = "" if name == MODEL else name
        holders = {name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)}
        return frozenset({"", name, *(holders - self._called if outer.modules else holders)})

    def _count(self, event: Event, scope: _Scope, around: _Counted | None) -> _Counted | None:
        if (around and around.name != event.name) or (found := flops_of(event)) is None:
            return around
        if around:  # autocast and DTensor call an operator again, with what really runs
            around.flops, around.shapes = found
            return around
        self._counted.append(
            _Counted(event.name, *found, scope, 0 if self._on_gpu else (event.dur or 0) / 1e6)
        )
        return self._counted[-1]

    def result(self, steps: int) -> ModelWork:
        modules = {name: ModuleWork(name, str(kind)) for name, kind in self._types.items()}
        for scope, seconds in self._seconds.items():
            for name in scope.modules & modules.keys():
                modules[name].backward_s += seconds * scope.is_backward
                modules[name].forward_s += seconds * (not scope.is_backward)
        total = ModelWork(steps, list(modules.values()), operators_s=self._operators_s)
        rates: dict[tuple[str, str], Rate] = {}
        for call in self._counted:
            total.counted_s += call.seconds
            if call.seconds:
                rate = rates.setdefault((call.name, call.shapes), Rate(call.name, call.shapes))
                _add(rate, Rate("", "", 1, call.flops, call.seconds), "count", "flops", "seconds")
            if not call.scope.is_recomputed:
                total.flops += call.flops
                for name in call.scope.modules & modules.keys():
                    modules[name].flops += call.flops
        total.rates = _longest(list(rates.values()))
        return total
