"""What a trace says of the model: each module's time, forward and backward, and the FLOPs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from .flops import FORMULAS, flops_of
from .kernel_classes import class_of
from .node import OUTSIDE_THE_MODEL, Node, Scope
from .tree import Tree

_MOST_OPERATORS = 100
_PRODUCTS = ("matmul", "convolution", "attention")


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
    flops: float = 0.0  # without the optimizer's, and what activation checkpointing computes again
    rates: list[Rate] = []
    operators_s: float = 0.0
    counted_s: float = 0.0  # the part of that in operators with a formula
    uncounted_products_s: float = 0.0  # and the part in products, convolutions and attention without one


def add_models(parts: list[ModelWork]) -> ModelWork:
    modules: dict[str, ModuleWork] = {}
    rates: dict[tuple[str, str], Rate] = {}
    total = ModelWork()
    for part in parts:
        _add(total, part, "steps", "flops", "operators_s", "counted_s", "uncounted_products_s")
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


@dataclass
class _Counted:
    """One call of an operator that has a formula."""

    operator: Node
    flops: int
    shapes: str
    seconds: float


def describe_model(tree: Tree) -> ModelWork:
    """Charges time and FLOPs to the modules. Collectives count for none."""
    collectives = set(tree.device.collectives)
    on_gpu = [one for one in tree.device.all if one.launch and one not in collectives]
    if tree.device.kernels:
        timed, by_scope = on_gpu, [(one.scope, one.seconds) for one in on_gpu]
    else:
        timed, by_scope = list(filter(is_outermost_operator, tree.calls)), _host_seconds(tree)
    modules = {name: ModuleWork(name, str(kind)) for name, kind in tree.module_types.items()}
    for scope, seconds in by_scope:
        for name in scope.modules & modules.keys():
            modules[name].backward_s += seconds * scope.is_backward
            modules[name].forward_s += seconds * (not scope.is_backward)
    total = ModelWork(len(tree.steps), list(modules.values()), operators_s=sum(one.seconds for one in timed))
    rates: dict[tuple[str, str], Rate] = {}
    counted = _counted_calls(tree)
    for work in on_gpu if tree.device.kernels else ():
        if around := _counted_around(work, counted):
            around.seconds += work.seconds
        elif class_of(work, tree) in _PRODUCTS:
            total.uncounted_products_s += work.seconds
    for call in counted.values():
        total.counted_s += call.seconds
        if call.seconds:
            key = (call.operator.name, call.shapes)
            rate = rates.setdefault(key, Rate(*key))
            _add(rate, Rate(*key, 1, call.flops, call.seconds), "count", "flops", "seconds")
    for operator, flops in _models_flops(tree, list(counted.values())):
        total.flops += flops
        for name in operator.scope.modules & modules.keys():
            modules[name].flops += flops
    total.rates = _longest(list(rates.values()))
    return total


def _models_flops(tree: Tree, calls: list[_Counted]) -> Iterator[tuple[Node, int]]:
    """Yields the FLOPs that the model needs: not the optimizer's, and none that are computed again.

    Compiled code calls no module when it computes a forward again. But a product has two gradients, so
    whatever a compiled backward does beyond twice its forward is repeated work.
    """
    allowed: defaultdict[Node | None, int] = defaultdict(int)
    for call in calls:
        if function := _compiled_function(call.operator):
            allowed[function] += 2 * call.flops
    for call in calls:
        operator, flops = call.operator, call.flops
        if operator.scope.is_recomputed or tree.is_update(operator):
            continue
        if operator.scope.forward and (function := _compiled_function(operator.scope.forward)) in allowed:
            flops = min(flops, allowed[function])
            allowed[function] -= flops
        yield operator, flops


def _compiled_function(operator: Node) -> Node | None:
    return next((around for around in operator.operators() if around.name == "CompiledFunction"), None)


def is_outermost_operator(call: Node) -> bool:
    around = call.caller.operators() if call.caller else ()
    return call.name.startswith("aten::") and not any(one.name.startswith("aten::") for one in around)


def _host_seconds(tree: Tree) -> list[tuple[Scope, float]]:
    """Gives each scope's time on the host, without that of the scopes inside it."""
    seconds: defaultdict[Scope, float] = defaultdict(float)
    for span in tree.spans:
        if span.scope is not (outer := span.parent.scope if span.parent else OUTSIDE_THE_MODEL):
            seconds[outer] -= span.seconds
            seconds[span.scope] += span.seconds
    return list(seconds.items())


def _counted_calls(tree: Tree) -> dict[Node, _Counted]:
    """Finds the outermost calls that have a formula. Without a GPU, each has its time on the host."""
    counted: dict[Node, _Counted] = {}
    for call in (call for call in tree.calls if call.name in FORMULAS):
        around = _counted_around(call, counted)
        if (around and around.operator.name != call.name) or not (found := flops_of(call)):
            continue
        if around:  # autocast and DTensor call an operator again, with what really runs
            around.flops, around.shapes = found
        else:
            counted[call] = _Counted(call, *found, 0.0 if tree.device.kernels else call.seconds)
    return counted


def _counted_around(node: Node, counted: dict[Node, _Counted]) -> _Counted | None:
    return next((counted[operator] for operator in node.operators() if operator in counted), None)
