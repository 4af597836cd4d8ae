"""A trace's work on the GPU, call by call: each operator with its kernels, inputs and stage."""

import re
from dataclasses import dataclass, field
from functools import cache

from .flops import FORMULAS, flops_of
from .kernel_classes import class_of
from .node import Node, Scope
from .tensors import Tensor, inputs_of
from .tree import Tree

PRODUCTS = ("matmul", "convolution", "attention")
_ACROSS_DEVICES = re.compile("HtoD|DtoH|PtoP")
_OUTSIDE_THE_MODEL = ("data", "to_device", "optimizer", "metrics", "callbacks", "checkpoint", "profiler")
# What layers call. No gradient's formula does, so in backward they are a forward that is computed again.
_LAYERS = re.compile(r"aten::(linear|conv\dd|(layer|batch|group|rms)_norm|scaled_dot_product_attention)")


@dataclass(eq=False)
class GpuCall:
    """One call of an operator. A kernel that no operator of torch's launched is a call of its own."""

    operator: Node
    flops: int
    kernels: list[Node] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    kind: str = "other"
    stage: str = "forward"

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


def gpu_calls(tree: Tree) -> list[GpuCall]:
    """Lists the calls in the order in which they ran. Collectives and copies between devices are left out."""
    calls: dict[Node, GpuCall] = {}
    collectives, flops = set(tree.device.collectives), cache(_flops)
    # Autocast's call only casts the inputs, and then calls the operator again.
    outer = {
        around
        for call in tree.calls
        if call.name in FORMULAS and call.caller
        for around in call.caller.operators()
        if around.name == call.name
    }
    for work in tree.device.all:
        if not work.launch or work in collectives or _ACROSS_DEVICES.search(work.name):
            continue
        operators = list(work.operators()) or [work.launch]
        owner = next((one for one in operators if flops(one) and one not in outer), operators[0])
        is_torchs = owner.name.startswith(("aten::", "triton_"))
        if (key := owner if is_torchs else work) not in calls:
            calls[key] = GpuCall(owner, flops(owner), inputs=inputs_of(owner) if is_torchs else [])
        calls[key].kernels.append(work)
    recomputing = {one.scope for one in tree.calls if one.scope.is_backward and _LAYERS.fullmatch(one.name)}
    for call in calls.values():
        kinds = [class_of(kernel, tree) for kernel in sorted(call.kernels, key=lambda one: -one.dur)]
        call.kind = next((kind for kind in kinds if kind in PRODUCTS), kinds[0])
        call.stage = _stage(call.kernels[0], tree, recomputing)
    return list(calls.values())


def _flops(operator: Node) -> int:
    found = flops_of(operator) if operator.name in FORMULAS else None
    return found[0] if found else 0


def _stage(kernel: Node, tree: Tree, recomputing: set[Scope]) -> str:
    scope, phase = kernel.scope, kernel.place[0]
    if scope.is_recomputed or (scope in recomputing and _builds_a_graph(kernel)):
        return "recomputed"
    if scope.is_backward:
        return "backward"
    if tree.is_update(kernel):
        return "optimizer"
    # In a loop whose model is not known, all is in the phase `other`.
    is_outside = phase in _OUTSIDE_THE_MODEL or (
        phase == "other" and ("forward",) in tree.places.microseconds
    )
    return "other" if is_outside and not scope.modules else "forward"


def _builds_a_graph(kernel: Node) -> bool:
    """torch numbers an operator only while autograd records, which it does not in a gradient's formula."""
    operators = (one for one in kernel.operators() if one.name.startswith("aten::"))
    return any("Sequence number" in operator.arguments() for operator in operators)
