"""How many samples and tokens a batch holds, and how much padding. Nothing here gives a device any work."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..faults import is_from_signal
from ..store.schema import UNREAD_MASKS

_MOST_PARTS = 100
_ARRAYS, _SEQUENCES = (torch.Tensor, np.ndarray), (list, tuple)


def sizes_of(batch: Any) -> dict[str, float]:
    """Reads a batch's sizes, and leaves out those that it does not show.

    They are `samples`; `tokens`, which leave out padding; `padding`; and `excess_padding`, the part of that
    beyond the batch's longest sample.
    """
    try:
        named = batch[0] if type(batch) in _SEQUENCES and batch else batch
        if isinstance(named, Mapping) and "input_ids" in named:
            return _sizes_of_text(named["input_ids"], named.get("attention_mask"))
        samples = samples_in(batch)
        return {"samples": samples} if samples else {}
    except Exception as error:  # the batch may be of the user's own class
        if is_from_signal(error):
            raise
        return {}


def sizes_of_input(inputs: Any) -> dict[str, float]:
    """Reads the sizes of a model's input. A vector shows none: it may be one sample's features."""
    is_vector = isinstance(inputs, torch.Tensor) and inputs.ndim == 1 and inputs.is_floating_point()
    return {} if is_vector else sizes_of(inputs)


def _sizes_of_text(ids: Any, mask: Any) -> dict[str, float]:
    shape, size = ids.shape, ids.numel()
    sizes: dict[str, float] = {"samples": shape[0]} if len(shape) > 1 else {}
    if not isinstance(mask, torch.Tensor) or mask.shape != shape or mask.is_floating_point():
        return sizes | {"tokens": size}
    if not mask.is_cpu:
        return sizes | {UNREAD_MASKS: 1}
    # A copy, because a tensor that NumPy has seen can never be resized again.
    values = mask.clone().numpy().reshape(-1, shape[-1]).astype(bool, copy=False)
    tokens, used = np.count_nonzero(values), np.count_nonzero(values.any(axis=0)) * len(values)
    return sizes | {"tokens": tokens, "padding": size - tokens, "excess_padding": size - used}


def samples_in(batch: Any) -> int | None:
    """Returns the first dimension of the batch's arrays; None if it has none, or if they disagree."""
    if isinstance(batch, Mapping):
        batch = batch.values()
    elif not isinstance(batch, _SEQUENCES):
        return batch.shape[0] if isinstance(batch, _ARRAYS) and batch.ndim else None
    sizes = {part.shape[0] for part in islice(batch, _MOST_PARTS) if isinstance(part, _ARRAYS) and part.ndim}
    return sizes.pop() if len(sizes) == 1 else None
