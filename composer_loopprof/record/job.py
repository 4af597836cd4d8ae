"""What a host says about its job."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import Struct

from ..tracing.saver import Upload
from .environment import placement


class Timestamp(Struct):
    epoch: int = 0
    batch: int = 0
    batch_in_epoch: int = 0


@dataclass(eq=False)
class Job:
    """One trainer's life. Its calls go into one attempt."""

    host: str
    run_name: str = field(default_factory=lambda: os.environ.get("RUN_NAME", "loopprof_run"))
    resumed: bool = False
    first_step: int = 0
    # Where the model is. None: ask CUDA whether this process uses it.
    device: torch.device | None = None
    # The host's own timestamp, for file names and trace handlers. None: the current stream's.
    timestamp: Callable[[], Any] | None = None
    upload: Upload | None = None

    def cuda_device(self) -> int | None:
        if self.device is not None and self.device.type != "cuda":
            return None
        if self.device is not None and self.device.index is not None:
            return int(self.device.index)
        if not torch.cuda.is_initialized():
            return None
        # Memory in use shows that the job has a context there, so that we create none.
        current = int(torch.cuda.current_device())
        return current if self.device is not None or torch.cuda.memory_reserved(current) else None


def loader_facts(loader: object) -> dict[str, Any]:
    """The settings that advice and comparisons refer to."""
    facts = {}
    for name in ("batch_size", "num_workers", "persistent_workers", "prefetch_factor", "pin_memory"):
        with suppress(Exception):
            if isinstance(value := getattr(loader, name), int):
                facts[name] = value
    if type(loader).__name__ == "DataLoaderDispatcher" and placement()["world_size"] > 1:  # Accelerate's
        facts["dispatched"] = True
    return facts


def length_of(loader: Any) -> int | None:
    with suppress(Exception):
        return len(loader)
    return None
