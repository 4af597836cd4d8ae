"""An operator's input tensors, and the bytes that it must move between the GPU and its memory."""

import re
from contextlib import suppress
from itertools import zip_longest
from math import prod
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from .node import Node

Shape = tuple[int, ...]

# Each type has many spellings in torch's traces. Any other is taken to have one byte.
_ITEM_BYTES = {r"complex|double|long|int64": 8, r"half|float16|short": 2, r"^float$|^int$|TensorList": 4}
# These write no result of an input's size: `copy_` and `fill_` write to an input, and the rest shrink it.
_WRITES_LITTLE = re.compile(
    r"aten::(copy_|fill_|zero_|sum|mean|a?min|a?max|arg\w+|var|std|all|any|\w*_?vector_norm)"
)
# These read only some rows of their first input.
_LOOKS_UP = ("aten::index_select", "aten::embedding")


class Tensor(NamedTuple):
    shape: Shape
    dtype: str
    strides: Shape = ()

    @property
    def size(self) -> int:
        return min(abs(prod(self.shape)), 2**63)

    @property
    def item_bytes(self) -> int:
        return next((size for name, size in _ITEM_BYTES.items() if re.search(name, self.dtype, re.I)), 1)

    @property
    def bytes(self) -> int:
        return self.size * self.item_bytes


class _Inputs(Struct):
    shapes: list[list[int | list[int]]] = field(default_factory=list, name="Input Dims")
    dtypes: list[str] = field(default_factory=list, name="Input type")
    strides: list[list[int | list[int]]] = field(default_factory=list, name="Input Strides")


def inputs_of(operator: Node) -> list[Tensor]:
    """Lists the tensors that have dimensions, also those inside a list. It is empty without shapes."""
    inputs, tensors = _Inputs(), []
    with suppress(msgspec.ValidationError):
        inputs = msgspec.convert(operator.arguments(), _Inputs)
    for at, (shape, dtype) in enumerate(zip(inputs.shapes, inputs.dtypes, strict=False)):
        strides = inputs.strides[at] if at < len(inputs.strides) else []
        tensors.append(Tensor(_numbers(shape), dtype, _numbers(strides)))
        tensors += [Tensor(tuple(one), dtype) for one in shape if isinstance(one, list)]
    return [tensor for tensor in tensors if tensor.shape]


def _numbers(values: list[int | list[int]]) -> Shape:
    return tuple(value for value in values if isinstance(value, int))


def factors(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """Gives a matrix product's two factors and its result, or nothing if the trace lacks them."""
    matrices = [tensor for tensor in inputs if len(tensor.shape) > 1]
    if "add" in name and len(matrices) > 2 and len(inputs[0].shape) > 1:  # the first is added
        matrices = matrices[1:]
    if len(matrices) < 2:
        return []
    left, right = matrices[:2]
    return [left, right, Tensor((*left.shape[:-1], right.shape[-1]), left.dtype)]


def bytes_moved(name: str, inputs: list[Tensor], flops: int) -> float:
    """Counts each input as read once and the result as written once.

    A trace has no results. Where the operator does not tell their size, it is that of the largest input.
    """
    read = sum(tensor.bytes for tensor in inputs)
    if not read:
        return 0
    if flops and "mm" in name:
        return sum(tensor.bytes for tensor in factors(name, inputs))
    if flops and name == "aten::convolution_backward":
        return 2 * read - inputs[0].bytes
    if flops and "convolution" in name and len(inputs) > 1:
        return read + inputs[0].item_bytes * flops / (2 * prod(inputs[1].shape[1:]) or 1)
    if name in _LOOKS_UP and len(inputs) > 1:
        return 2 * inputs[1].size * inputs[0].bytes / (inputs[0].shape[0] or 1)
    if not name.startswith("aten::") or _WRITES_LITTLE.fullmatch(name):  # Triton lists results as inputs
        return read
    if name.startswith("aten::_fused_adam"):  # of its four lists, it writes all but the gradients
        return 1.75 * read
    if inputs[0].dtype == "TensorList":
        return 2 * read if name in ("aten::cat", "aten::stack") else read
    return read + _result(inputs).bytes


def _result(inputs: list[Tensor]) -> Tensor:
    """Gives the largest input, or what the inputs broadcast to."""
    largest = max(inputs, key=lambda tensor: tensor.bytes)
    sizes = [set(one) for one in zip_longest(*(tensor.shape[::-1] for tensor in inputs), fillvalue=1)]
    can_broadcast = all(len(one - {1}) <= 1 for one in sizes)
    return Tensor(tuple(map(max, sizes[::-1])), largest.dtype) if can_broadcast else largest
