"""What a host says about its job."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..tracing.saver import Upload
from .passes import Pass


@dataclass(eq=False)
class HostInfo:
    """One trainer's life. Its calls go into one attempt."""

    host: str
    # What `{run_name}` stands for in folders and file names.
    run_name: str = field(default_factory=lambda: os.environ.get("RUN_NAME", "loopprof_run"))
    resumed: bool = False
    first_step: int = 0
    # Where the model is. None: ask CUDA whether this process uses it.
    device: torch.device | None = None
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
