"""What a reader knows a kernel by: its operator, its module and a short name."""

import re
from collections import defaultdict

from ..text import without_numbers
from .node import Node

_LONGEST = 60
# Templates that run any function, and what names that function among their arguments.
_TEMPLATE = re.compile(r"\w*elementwise_kernel\w*|(reduce|multi_tensor_apply|device)_kernel|Kernel\d?")
_FUNCTION = re.compile(
    r"\b(?!gpu_kernel|[AB]?Unary|Binary)(\w+_kernel_\w+|\w+_kernel|\w+(?:[Ff]unctor|Ops)\w*|cutlass_\w+)\b(?!::)"
)


def short_name(kernel: str) -> str:
    """Gives a kernel's function without its namespaces and arguments, or for a template what it runs."""
    head, *arguments = re.split(r"[<(]", kernel.replace("(anonymous namespace)::", ""), maxsplit=1)
    name = head.removeprefix("void ").rpartition("::")[2].strip() or kernel
    if arguments and _TEMPLATE.fullmatch(name) and (function := _FUNCTION.search(arguments[0])):
        name = function[0]
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST - 2]}.."


def main_operator(kernels: list[Node]) -> str:
    """Gives the operator that launched most of the kernels' time. It may be empty."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for kernel in kernels:
        seconds[next((operator.name for operator in kernel.operators()), "")] += kernel.seconds
    return max(seconds, key=seconds.__getitem__)


def main_module(kernels: list[Node]) -> str:
    """Gives the innermost module that launched over half of their time, with `*` for any of like layers."""
    own: defaultdict[str, float] = defaultdict(float)
    for kernel in kernels:
        own[kernel.module] += kernel.seconds
    alike: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for module, seconds in own.items():
        for depth in range(module.count(".") + 1):
            holder = module.rsplit(".", depth)[0]
            alike[without_numbers(holder)][holder] += seconds
    half_s = sum(own.values()) / 2
    names = [
        pattern if len(members) > 1 else next(iter(members))
        for pattern, members in alike.items()
        if sum(members.values()) > half_s
    ]
    # A path that ends in `*` says no more than that of the list which holds the layers.
    return re.sub(r"(^|\.)\*$", "", max(names, key=lambda name: name.count("."), default=""))
