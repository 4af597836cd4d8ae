"""The bytes of a job's parameters, gradients and optimizer state on one device."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy


def state_bytes(parts: Iterable[Any], device: torch.device) -> dict[str, int]:
    """Sizes these models and optimizers, under the names of `MemoryReading`. What is not known is left out.

    Each storage counts once, so tied weights and views of a flat buffer do. Of a sharded tensor, only this
    rank's shard counts.
    """
    parts = [getattr(part, "optim", part) if hasattr(part, "param_groups") else part for part in parts]
    models = [part for part in parts if isinstance(part, torch.nn.Module)]
    optimizers = [part for part in parts if hasattr(part, "param_groups")]
    if not (models or optimizers):
        return {}
    weights = [one for model in models for one in model.parameters()]
    weights += [one for part in optimizers for group in part.param_groups for one in group["params"]]
    weights = [one for one in weights if isinstance(one, torch.Tensor) and not is_lazy(one)]
    seen: set[int] = set()
    sizes = {
        "parameters_bytes": bytes_of(weights, device, seen),
        "trainable_bytes": bytes_of([one for one in weights if one.requires_grad], device, set()),
        "gradients_bytes": bytes_of([one.grad for one in weights if one.is_leaf], device, seen),
    }
    if optimizers:
        sizes["optimizer_bytes"] = bytes_of(
            [getattr(part, "state", None) for part in optimizers], device, seen
        )
    return sizes


def bytes_of(value: Any, device: torch.device, seen: set[int]) -> int:
    """Sums the storages of the tensors in lists and dicts, but for those in `seen`, and adds them to it."""
    total = 0
    for tensor in _plain_tensors(value):
        if tensor.device == device and (storage := tensor.untyped_storage())._cdata not in seen:
            seen.add(storage._cdata)
            total += storage.nbytes()
    return total


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    inner: Iterable[Any] = ()
    if isinstance(value, Mapping):
        inner = value.values()
    elif isinstance(value, list | tuple):
        inner = value
    elif not isinstance(value, torch.Tensor):
        return
    elif hasattr(value, "__tensor_flatten__"):  # a DTensor, or a quantized one
        inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif value.is_sparse:
        inner = (value._indices(), value._values())
    elif value.layout == torch.strided:
        yield value
    for part in inner:
        yield from _plain_tensors(part)
