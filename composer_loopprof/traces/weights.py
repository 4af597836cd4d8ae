"""Telling the allocations that have a weight's size, whatever the batch, from those that grow with it."""

from collections import Counter
from collections.abc import Iterable

from ..memory.caching_allocator import could_hold
from .node import Node
from .tensors import Tensor, inputs_of

ACCUMULATE = "torch::autograd::AccumulateGrad"
# Where these have their weight, among the inputs that have dimensions.
_WEIGHT_AT = {
    "aten::embedding": 0,
    "aten::embedding_bag": 0,
    "aten::linear": 1,
    **{f"aten::conv{kind}{rank}d": 1 for kind in ("", "_transpose") for rank in (1, 2, 3)},
}
# The last input of these is a weight if a parameter has its shape.
_PRODUCTS = ("aten::matmul", "aten::mm", "aten::addmm")


def outermost(node: Node) -> Node | None:
    """Gives the operator that Python called. A recomputed one lies inside those of the backward pass."""
    found = None
    for operator in node.operators():
        if operator.scope.is_recomputed != node.scope.is_recomputed:
            break
        if operator.name.startswith("aten::"):
            found = operator
    return found


class Weights:
    """A shape alone proves nothing, as 4,096 tokens and a layer 4,096 wide look alike. So each call that has
    a weight answers for one cast of it, and each of its backward steps for one gradient.
    """

    def __init__(self, calls: Iterable[Node]) -> None:
        gradients = (tensor for call in calls if call.name == ACCUMULATE for tensor in inputs_of(call))
        self._shapes = {shape for tensor in gradients for shape in (tensor.shape, tensor.shape[::-1])}
        self._seen: Counter[object] = Counter()

    def of(self, operator: Node) -> Tensor | None:
        if operator.name in _WEIGHT_AT:
            return next(iter(inputs_of(operator)[_WEIGHT_AT[operator.name] :]), None)
        inputs = inputs_of(operator) if operator.name in _PRODUCTS else []
        return inputs[-1] if inputs and inputs[-1].shape in self._shapes else None

    def claims(self, allocation: Node, size: int) -> bool:
        """Tells whether an allocation is a weight's cast or its gradient. Ask once for each."""
        scope = allocation.scope
        operator = outermost(scope.forward or allocation)
        if not operator or not (weight := self.of(operator)):
            return False
        if scope.forward:
            owner: object = scope  # each step of backward has its own
            is_like_it = any(could_hold(size, weight.size * width) for width in (2, 4, weight.item_bytes))
            # An input of the weight's size has a gradient too, so then only the second such block counts.
            turn = sum(tensor.size == weight.size for tensor in inputs_of(operator))
        else:
            owner, turn = operator, 1
            casts = (call for call in allocation.operators() if call.name == "aten::_to_copy")
            is_like_it = any(tuple(shape) == weight.shape for call in casts for shape in call.shapes[:1])
        self._seen[owner] += is_like_it
        return is_like_it and self._seen[owner] == turn
