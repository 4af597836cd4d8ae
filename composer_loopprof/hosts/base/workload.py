"""What can be read from a job's model and loader, whatever its trainer."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...faults import ignoring
from ...record.launchers import placement

_SETTINGS = ("batch_size", "num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
# How far a DataLoader is looked for inside whatever wraps it.
_MOST_WRAPPERS, _MOST_PARTS = 3, 100


@dataclass(frozen=True)
class Workload:
    """What a trainer trains. What it does not know is None."""

    model: Any = None
    optimizer: Any = None
    device: torch.device | None = None
    # Any further models and optimizers, such as a teacher or a GAN's second half.
    others: tuple[Any, ...] = ()
    # The samples in one forward pass of training, where the trainer splits the loader's batches.
    microbatch: int | None = None

    def find_device(self) -> torch.device | None:
        """Returns the trainer's device, or else the model's accelerator. One on the CPU may yet be moved."""
        if self.device is not None or not isinstance(self.model, torch.nn.Module):
            return self.device
        moved = (weights for weights in self.model.parameters() if not (weights.is_cpu or weights.is_meta))
        return next((weights.device for weights in moved), None)


def length_of(loader: Any) -> int | None:
    with ignoring(Exception):
        return len(loader)
    return None


def loader_facts(loader: Any) -> dict[str, Any]:
    """Returns the loader's settings that advice and comparisons refer to."""
    facts = {}
    with ignoring(Exception):  # any attribute may be the user's own code
        loader = _unwrapped(loader)
        for name in _SETTINGS:
            if isinstance(value := getattr(loader, name, None), int):
                facts[name] = value
        if isinstance(size := getattr(getattr(loader, "batch_sampler", None), "batch_size", None), int):
            facts.setdefault("batch_size", size)
        if type(loader).__name__ == "DataLoaderDispatcher" and placement()["world_size"] > 1:  # Accelerate's
            facts["dispatched"] = True
    return facts


def _unwrapped(loader: Any) -> Any:
    """Returns the one DataLoader behind a progress bar, a prefetcher or a generator; else the loader."""
    level = [loader]
    for _ in range(_MOST_WRAPPERS + 1):
        if found := {id(part): part for part in level if isinstance(part, DataLoader)}:
            return found.popitem()[1] if len(found) == 1 else loader
        parts = (part for wrapper in level for part in islice(_parts_of(wrapper), _MOST_PARTS))
        level = list(islice(parts, _MOST_PARTS))
    return loader


def _parts_of(wrapper: Any) -> Iterable[Any]:
    if inspect.isgenerator(wrapper):
        return inspect.getgeneratorlocals(wrapper).values()
    if isinstance(wrapper, dict):
        return wrapper.values()
    if isinstance(wrapper, list | tuple):
        return wrapper
    return getattr(wrapper, "__dict__", {}).values() if isinstance(wrapper, Iterable) else ()
