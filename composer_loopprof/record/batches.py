"""How many samples and tokens a batch holds, and how much padding. Nothing here waits for a device."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..faults import is_from_signal
from . import clock

_MOST_PARTS = 100
# Counting a mask on a GPU launches a few kernels, so it is not done for every short step.
_DEVICE_COUNT_EVERY_NS = 100_000_000
_ARRAYS, _SEQUENCES = (torch.Tensor, np.ndarray), (list, tuple)
# Cached, because a check against an abstract class would run Python code in every step.
_is_mapping: Callable[[type], bool] = lru_cache(100)(lambda kind: issubclass(kind, Mapping))

Quantities = dict[str, float]


class BatchSizes:
    """Reads the batches of one stream.

    It gives `samples`; `tokens`, which leave out padding; `padding`; and `excess_padding`, the part of that
    beyond the batch's longest sample. What a batch does not show is left out.
    """

    def __init__(self) -> None:
        self._device_masks = DeviceMasks()

    def of(self, batch: Any) -> Quantities:
        try:
            named = batch[0] if type(batch) in _SEQUENCES and batch else batch
            if _is_mapping(type(named)) and "input_ids" in named:
                return self._of_text(named["input_ids"], named.get("attention_mask"))
            samples = samples_in(batch)
            return {"samples": samples} if samples else {}
        except Exception as error:  # the batch may be of the user's own class
            if is_from_signal(error):
                raise
            return {}

    def _of_text(self, ids: Any, mask: Any) -> Quantities:
        shape, size = ids.shape, ids.numel()
        sizes: Quantities = {"samples": shape[0]} if len(shape) > 1 else {}
        if not isinstance(mask, torch.Tensor) or mask.shape != shape or mask.is_floating_point():
            sizes["tokens"] = size
            return sizes
        if mask.is_cpu:
            values = mask.numpy().reshape(-1, shape[-1]).astype(bool, copy=False)
            tokens = np.count_nonzero(values)
            used = size if tokens == size else np.count_nonzero(values.any(axis=0)) * len(values)
        elif mask.is_cuda and (shares := self._device_masks.latest_shares(mask)):
            tokens, used = size * shares[0], size * shares[1]
        else:
            return sizes
        sizes.update(tokens=tokens, padding=size - tokens, excess_padding=size - used)
        return sizes


class DeviceMasks:
    """Counts masks that are on a GPU. The counts arrive later, and then stand for the batches that follow."""

    def __init__(self) -> None:
        self._counts: torch.Tensor | None = None  # negative until the GPU has written them
        self._awaited: tuple[int, int] | None = None  # that mask's size and width
        self._due = 0
        self._shares: tuple[float, float] | None = None

    def latest_shares(self, mask: torch.Tensor) -> tuple[float, float] | None:
        """Gives the share of positions that are tokens, and the share of columns that hold any."""
        if self._counts is None:
            self._counts = torch.empty(2, dtype=torch.int64, device="cpu", pin_memory=True)
        if self._awaited and min(counts := self._counts.tolist()) >= 0:
            self._shares = counts[0] / self._awaited[0], counts[1] / self._awaited[1]
            self._awaited = None
        if not self._awaited and clock.now() >= self._due and not torch.cuda.is_current_stream_capturing():
            self._due = clock.now() + _DEVICE_COUNT_EVERY_NS
            self._awaited = mask.numel(), mask.shape[-1]
            in_columns = mask.reshape(-1, mask.shape[-1]).count_nonzero(0)
            counted = torch.stack([in_columns.sum(), in_columns.count_nonzero()])
            self._counts.fill_(-1).copy_(counted, non_blocking=True)
        return self._shares


def samples_in(batch: Any) -> int | None:
    """Returns the first dimension of the batch's arrays; None if it has none, or if they disagree."""
    if _is_mapping(type(batch)):
        batch = batch.values()
    elif not isinstance(batch, _SEQUENCES):
        return batch.shape[0] if isinstance(batch, _ARRAYS) and batch.ndim else None
    sizes = {part.shape[0] for part in islice(batch, _MOST_PARTS) if isinstance(part, _ARRAYS) and part.ndim}
    return sizes.pop() if len(sizes) == 1 else None
