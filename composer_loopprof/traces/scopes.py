"""Giving each span its modules. In backward, those are the modules of the forward operator."""

from bisect import bisect_right
from collections.abc import Iterable

import msgspec
from msgspec import Struct, field

from .assemble import MODEL
from .node import OUTSIDE_THE_MODEL, Node, Scope

BACKWARD_STEP = "autograd::engine::evaluate_function: "


def add_scopes(tracks: Iterable[list[Node]], called: set[str]) -> None:
    """Sets each span's scope. The training thread must come first: on a GPU, another runs its backward pass.

    `called` has the names of the modules that have spans.
    """
    training_graph = _Graph()
    for track in tracks:
        graph, forward = _Graph(), None
        if not training_graph.operators:
            training_graph = graph
        for index, span in enumerate(track):
            span.scope = outer = span.parent.scope if span.parent else OUTSIDE_THE_MODEL
            if span.cat == "module":
                span.scope = _scope_of_module(span.name, outer, called)
            elif span.name.startswith(BACKWARD_STEP):
                # A step without a number adds up the gradient that the one before it gave. One inside
                # another is of a graph that checkpointing has just made again, on this thread.
                if (number := _number_of_step(track, index)) >= 0:
                    forward = (graph if outer.is_backward else training_graph).operator(number)
                modules = forward.scope.modules if forward else frozenset()
                span.scope = Scope(modules, is_backward=True, forward=forward)
            elif span.cat == "cpu_op" and (outer.is_recomputed or not outer.is_backward):
                graph.add(span)


def _scope_of_module(name: str, outer: Scope, called: set[str]) -> Scope:
    """Counts a module for those that hold it too. A shared one counts for its caller, not for its owner."""
    # A forward that is computed again is no part of the module whose gradient asked for it.
    around = frozenset() if outer.is_backward and not outer.is_recomputed else outer.modules
    name = "" if name == MODEL else name
    holders = {name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)}
    modules = around | {"", name, *(holders - called if around else holders)}
    return Scope(modules, outer.is_backward, is_recomputed=outer.is_backward)


class _Graph:
    """One thread's forward operators. Each step of backward has the sequence number of its operator."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self.operators: list[Node] = []

    def add(self, operator: Node) -> None:
        if (number := _sequence_number(operator)) >= (self._numbers[-1] if self._numbers else 0):
            self._numbers.append(number)
            self.operators.append(operator)

    def operator(self, number: int) -> Node | None:
        """Gives the last operator up to a number, since some repeat a number and others use several."""
        index = bisect_right(self._numbers, number)
        return self.operators[index - 1] if index else None


class _Sequence(Struct, gc=False):
    number: int = field(default=-1, name="Sequence number")


_decode_sequence = msgspec.json.Decoder(_Sequence).decode


def _sequence_number(span: Node) -> int:
    try:
        return _decode_sequence(span.args).number
    except msgspec.ValidationError:
        return -1


def _number_of_step(track: list[Node], index: int) -> int:
    """Reads the number from the gradient function inside the step. The step lacks it if a hook ran first."""
    step = track[index]
    end = step.end
    for inner in map(track.__getitem__, range(index + 1, len(track))):
        if inner.ts >= end:
            break
        if step.name == BACKWARD_STEP + inner.name:
            return _sequence_number(inner)
    return _sequence_number(step)
