"""The class of work that a kernel does, such as a matrix product or a copy."""

import re
from functools import lru_cache

from .device_work import is_collective
from .node import Node
from .tree import Tree

CLASSES = (
    "matmul",
    "convolution",
    "attention",
    "normalization",
    "elementwise",
    "reduction",
    "copy",
    "optimizer",
    "communication",
    "other",
)
# Whatever runs inside one of these is attention, also where it falls back to products and a softmax.
_ATTENTION = re.compile(r"(scaled_dot_product|flash|efficient|cudnn|flex)_att")
# By an operator's whole name, without "aten::", "_foreach_", "_backward" and underscores at either end.
_BY_OPERATOR = {
    "matmul": r"(\w+_|add|b|badd|addb)?mm(_v2|_activation)?|(add)?mv|v?dot|addr|matmul|linear",
    "convolution": r"\w*conv(olution|_|\dd)\w*",
    "optimizer": r"fused_(adamw?|sgd|adagrad)",
    "normalization": r"\w*(batch|layer|group|instance|rms|weight)_norm\w*",
    "reduction": (
        r"(nan)?sum|mean|prod|a?(min|max)|aminmax|arg(min|max)|(var|std)(_mean)?|all|any|\w*norm|logsumexp|"
        r"cum(sum|prod)|\w*softmax\w*|\w*pool\dd\w*|nll_loss\w*"
    ),
    "copy": r"\w*copy|clone|cat|stack|\w*pad\w*|roll|flip|index\w*|gather|scatter\w*|embedding\w*",
    "elementwise": (
        r"add|r?sub|mul|div|addc(mul|div)|lerp|neg|abs|sign|pow|r?sqrt|reciprocal|exp|log(1p)?|erf|sin|cos|"
        r"\w*(tanh|sigmoid|elu|silu|swish|mish)|glu|softplus|threshold|clamp\w*|m(in|ax)imum|remainder|round|"
        r"floor|where|\w*fill|zero|tri[lu]|eq|ne|[lg][te]|(logical|bitwise)_\w+|nan_to_num|\w*dropout|"
        r"bernoulli|uniform|normal|arange|mse_loss"
    ),
}
# By a part of the kernel's name. The first that matches counts. Inductor names a kernel after all that it
# fused, such as a convolution's bias, so its own prefix comes first.
_BY_KERNEL = [
    ("elementwise", r"^triton_poi"),
    ("normalization", r"(batch|layer|group|instance|rms)_?norm|\bbn_|GammaBeta"),
    ("reduction", r"^triton_(red|per)"),
    ("attention", r"attention|attn|flash|fmha|sdpa"),
    ("optimizer", r"(?<!h)adam|sgd"),
    ("convolution", r"conv(?!ert)|fprop|[dw]grad|implicit_gemm|\bigemm_|scudnn|winograd"),
    ("matmul", r"(?<!fb)gemm|gemv|matmul|nvjet|^Cijk_|splitKreduce|^triton_tem"),
    ("copy", r"copy|memcpy|transpose|nchwToNhwc|nhwcToNchw|index_?(select|elementwise)|gather|scatter"),
    ("elementwise", r"elementwise|multi_tensor_apply|^triton_for"),
    ("reduction", r"reduce|softmax|pool"),
]


def seconds_by_class(tree: Tree) -> dict[str, float]:
    seconds = dict.fromkeys(CLASSES, 0.0)
    for kernel in tree.device.kernels:
        seconds[class_of(kernel, tree)] += kernel.seconds
    return seconds


def class_of(kernel: Node, tree: Tree) -> str:
    """Goes by what launched the kernel. Names differ from card to card, so they are the last resort."""
    if is_collective(kernel.name):
        return "communication"
    if tree.is_update(kernel):
        return "optimizer"
    operators = [operator.name for operator in kernel.operators()]
    if any(name.startswith("aten::") and _ATTENTION.search(name) for name in operators):
        return "attention"
    return (operators and _by_operator(operators[0])) or _by_kernel(kernel.name)


@lru_cache(maxsize=4096)
def _by_operator(name: str) -> str | None:
    if not name.startswith("aten::"):
        return None
    stem = re.sub(r"^aten::(_foreach)?|_backward", "", name).strip("_")
    return next((kind for kind, pattern in _BY_OPERATOR.items() if re.fullmatch(pattern, stem)), None)


@lru_cache(maxsize=4096)
def _by_kernel(name: str) -> str:
    return next((kind for kind, pattern in _BY_KERNEL if re.search(pattern, name, re.IGNORECASE)), "other")
