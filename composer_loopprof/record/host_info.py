"""What a host says about its job."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..tracing.saver import Upload
from .devices import accelerator
from .passes import Pass


@dataclass(eq=False)
class HostInfo:
    """One trainer's life. Its calls go into one attempt."""

    host: str
    # What `{run_name}` stands for in folders and file names.
    run_name: str = field(default_factory=lambda: os.environ.get("RUN_NAME", "loopprof_run"))
    resumed: bool = False
    first_step: int = 0
    # Where the model was as the call began. None: ask `find_device`, and then torch, what is in use now.
    device: torch.device | None = None
    find_device: Callable[[], torch.device | None] | None = None
    find_model: Callable[[], Any] | None = None
    # The host's own timestamp, for file names and trace handlers. None: the current stream's.
    timestamp: Callable[[], Any] | None = None
    upload: Upload | None = None
    # The host's own name for the run. The report shows it; the folder does not depend on it.
    title: str | None = None
    # Whether the host's own collectives, in which a rank waits for the others, are in the phase `other`.
    collectives_in_other: bool = False
    # Whether this process made an attempt before it resumed, which belongs to the same run.
    evaluated_first: bool = False
    has_trained: bool = False
    # What tells a trainer with a run of its own from the next. None: it shares the Profiler's run.
    owner: object = None
    latest_passes: dict[str, Pass] = field(default_factory=dict)  # by stream

    def model(self) -> Any:
        return self.find_model() if self.find_model else None

    def accelerator(self) -> torch.device | None:
        return accelerator(self.device or (self.find_device() if self.find_device else None))

    def cuda_device(self) -> int | None:
        device = self.accelerator()
        return device.index if device is not None and device.type == "cuda" else None
